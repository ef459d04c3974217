"""The handles and futures that torch.distributed gets back for its calls."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from dpl import _torch
from dpl.comm.engine.negotiation import describe
from dpl.comm.engine.operation import Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile, no_compile_methods

# A future's callbacks may communicate and wait in turn, so they cannot run inside the engine, nor
# queue behind each other. The pool starts a thread only when none is idle.
_future_threads = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="dpl-future")


def _new_future(outputs: Sequence[Tensor]) -> Future[Any]:
    return Future(devices=list({tensor.device for tensor in outputs if not tensor.is_cpu}))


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

    def get_future(self) -> Future[Any]:
        future = _new_future(self._outputs)
        future.set_result(self._outputs)
        return future


@no_compile_methods
class Submitted(Finished):
    """The handle of one call's submitted operations. They end in order, so it watches the last."""

    def __init__(
        self, scheduler: GroupScheduler, operations: Sequence[Operation], outputs: list[Tensor]
    ) -> None:
        super().__init__(outputs)
        self._scheduler, self._operations, self._last = scheduler, operations, operations[-1]
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ends_within(timeout.total_seconds()):
            what = describe(self._last.header)
            raise dist.DistBackendError(f"{what} did not end within {timeout.total_seconds():g} s")
        for operation in self._operations:
            self._scheduler.wait(operation)
        return True

    def _ends_within(self, seconds: float) -> bool:
        ended = threading.Event()
        self._scheduler.when_done(self._last, ended.set)
        return ended.wait(seconds)

    def is_completed(self) -> bool:
        # On a GPU, only waiting orders the caller's stream behind the operation.
        if self._last.done:
            with suppress(Exception):
                self.wait()
        return self._last.done

    def exception(self) -> BaseException | None:
        return next((each.error for each in self._operations if each.error), None)

    def get_future(self) -> Future[Any]:
        if self._future is None:
            self._future = _new_future(self._outputs)
            self._scheduler.when_done(self._last, self._complete_soon)
        return self._future

    def _complete_soon(self) -> None:
        with suppress(RuntimeError):  # the pool takes no work once the interpreter is exiting
            _future_threads.submit(self._complete, self._future)

    def _complete(self, future: Any) -> None:
        # The future takes its events from the current stream, and its users' streams wait for them.
        self._scheduler.prepare_thread()
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self._outputs)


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
