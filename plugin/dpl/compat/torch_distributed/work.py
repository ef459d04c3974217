"""The handles and futures that torch.distributed gets back for its calls."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from dpl import _torch
from dpl.comm.engine.callers import mark_callback_thread
from dpl.comm.engine.negotiation import describe
from dpl.comm.engine.operation import Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile, no_compile_methods
from dpl.compat.torch_distributed.options import seconds_of

# A future's callbacks may communicate and wait in turn, so they cannot run inside the engine, nor
# queue behind each other. The pool starts a thread only when none is idle.
_future_threads = ThreadPoolExecutor(1024, "dpl-future", initializer=mark_callback_thread)


@no_compile_methods
class _Future(Future[Any]):
    """Runs a callback at once and on the caller's thread, on a GPU or inside backward.

    NCCL's futures are complete from the start, and hooks such as PowerSGD count on that: their
    callbacks make collectives, which on another thread would race with the next bucket's.
    """

    def __init__(self, outputs: Sequence[Tensor], work: "Unfinished | None" = None) -> None:
        gpus = list({tensor.device for tensor in outputs if not tensor.is_cpu})
        super().__init__(devices=[*gpus])
        self._on_gpu, self._work = bool(gpus), work
        self._completing = threading.RLock()

    def then(self, callback: Callable[[Future[Any]], Any]) -> Future[Any]:
        self._before_callback()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Future[Any]], None]) -> None:
        self._before_callback()
        super().add_done_callback(callback)

    def _before_callback(self) -> None:
        if self._on_gpu or in_backward():
            self.complete()

    def complete(self) -> None:
        """Waits for the work, which on a GPU need only be queued, and takes its outcome."""
        with self._completing:
            work, self._work = self._work, None
            if work is None:
                return
            # The future takes its events from the current stream, and its users wait for those.
            with work.on_side_stream():
                try:
                    outputs = work.result()
                except Exception as error:
                    self.set_exception(error)
                else:
                    self.set_result(outputs)


@no_compile_methods
class Finished(dist.Work):
    """The handle of a call that has ended."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        return self._source_rank()

    def _source_rank(self) -> int:
        raise RuntimeError("only the handle of a recv has a source rank")

    def get_future(self) -> Future[Any]:
        future = _Future(self._outputs)
        future.set_result(self._outputs)
        return future


@no_compile_methods
class Unfinished(Finished):
    """The handle of a call that ends later. A subclass says how to wait for that."""

    _future: _Future | None = None

    def _wait(self) -> None:
        raise NotImplementedError

    def _when_done(self, callback: Callable[[], object]) -> None:
        """The callback may run inside the engine."""
        raise NotImplementedError

    def _prepare_thread(self) -> None:
        """Readies one of the pool's threads for waiting."""

    def on_side_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _describe(self) -> str:
        raise NotImplementedError

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (seconds := seconds_of(timeout)) and not self.ends_within(seconds):
            raise dist.DistBackendError(f"{self._describe()} did not end within {seconds:g} s")
        self._wait()
        return True

    def ends_within(self, seconds: float) -> bool:
        ended = threading.Event()
        self._when_done(ended.set)
        return ended.wait(seconds)

    def get_future(self) -> Future[Any]:
        if self._future is None:
            self._future = _Future(self._outputs, self)
            self._when_done(self._complete_soon)
        return self._future

    def _complete_soon(self) -> None:
        with suppress(RuntimeError):  # the pool takes no work once the interpreter is exiting
            _future_threads.submit(self._complete)

    def _complete(self) -> None:
        assert self._future is not None
        self._prepare_thread()
        self._future.complete()


@no_compile_methods
class Submitted(Unfinished):
    """The handle of one call's submitted operations. They end in order, so it watches the last."""

    def __init__(
        self,
        scheduler: GroupScheduler,
        operations: Sequence[Operation],
        outputs: list[Tensor],
        source: int | None = None,
    ) -> None:
        """`source` is the sender's rank in the group, if the call is a recv."""
        super().__init__(outputs)
        self._scheduler, self._operations, self._last = scheduler, operations, operations[-1]
        self._source = source

    def _wait(self) -> None:
        for operation in self._operations:
            self._scheduler.wait(operation)

    def _when_done(self, callback: Callable[[], object]) -> None:
        self._scheduler.when_done(self._last, callback)

    def _prepare_thread(self) -> None:
        self._scheduler.prepare_thread()

    def on_side_stream(self) -> AbstractContextManager[object]:
        return self._scheduler.on_side_stream()

    def _describe(self) -> str:
        return describe(self._last.header)

    def is_completed(self) -> bool:
        # On a GPU, only waiting orders the caller's stream behind the operation.
        if self._last.done:
            with suppress(Exception):
                self.wait()
        return self._last.done

    def exception(self) -> BaseException | None:
        return next((each.error for each in self._operations if each.error), None)

    def _source_rank(self) -> int:
        return super()._source_rank() if self._source is None else self._source


def profiled(name: str, start: Callable[..., Finished], *arguments: Any) -> Finished:
    """Starts a call, which torch.profiler shows under a name like those of Gloo.

    Of an asynchronous call it shows only the start: a record that ends after its profiler has
    stopped makes torch write to freed memory. The engine has a span of its own for the wait.
    """
    if not _torch.is_profiling():
        return start(*arguments)
    with torch.profiler.record_function(f"dpl:{name}"):
        return start(*arguments)


def in_backward() -> bool:
    return _torch.current_task() != -1


def wait_at_end_of_backward(work: Submitted) -> None:
    """Makes backward wait for the work before DDP does.

    DDP blocks on the future, where the engine cannot hurry it, and an error there crashes it.
    """

    @no_compile
    def wait() -> None:
        work.wait()

    _torch.at_end_of_task(wait)
