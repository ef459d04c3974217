"""Takes a group's operations from any thread, and runs them in one order on all its ranks.

    run(), submit() --> OperationQueue --> Rounds --> Communicator --> a backend
                        queue.py           rounds.py

A blocking call runs the rounds itself. The progress thread does so only for submitted operations
that nobody waits for yet. The main thread takes no lock but the queue's.
"""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from dpl import _torch, tracing
from dpl.comm import _native, cuda
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.callers import Callers, ProgressThread
from dpl.comm.engine.inquiry import History
from dpl.comm.engine.negotiation import REFUSAL, Failure
from dpl.comm.engine.operation import BareRound, Header, Operation
from dpl.comm.engine.queue import OperationQueue
from dpl.comm.engine.rounds import JoinHook, Rounds
from dpl.comm.engine.streams import Streams
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl_launcher.runtime import deadline_clock
from dpl_launcher.runtime.accounting.ledger import COLLECTIVE, ledger

if TYPE_CHECKING:
    from dpl.comm.engine.failure_detector import FailureDetector

WORLD_KEY = 0  # groups are numbered, and the world is the first
_LONG_WAIT_SECONDS = 1.0


class GroupScheduler:
    """Other modules change a scheduler through its methods alone."""

    def __init__(
        self,
        key: Hashable,
        ranks: tuple[int, ...],
        rank: int,
        connect: Callable[["GroupScheduler"], Communicator],
        detector: "FailureDetector",
    ) -> None:
        """`ranks` are global, and `rank` is this process's index among them."""
        self.key, self.ranks, self.rank, self.size = key, ranks, rank, len(ranks)
        self.failure_raised = False  # the script has seen why the group is broken
        # If set, the next blocking call runs inside this context. See train/balance/stopwatch.py.
        self.around_wait: Callable[[], AbstractContextManager[object]] | None = None
        self._detector = detector
        self._queue = OperationQueue()
        self._callers = Callers(key, key == WORLD_KEY, rank, self._queue)
        self._main_thread = threading.main_thread().ident
        self.rounds = Rounds(
            ranks, rank, self._queue, self._callers, detector, partial(connect, self), self.check
        )
        self._progress: threading.Thread | None = None
        self._in_long_wait: Callable[[], None] | None = None  # see gpu/reservation.py

    # Operations.

    @no_compile
    def run(self, operation: Operation) -> Any:
        """Runs the operation and returns its result. In an idle group, on this thread alone."""
        if (
            tracing.log or tracing.is_profiling()
        ) and operation.announced is None:  # is_on(), inline
            with tracing.span(operation.activity(tracing.Kind.COLLECTIVE)):
                return self.run(operation)
        if (around := self.around_wait) is not None:
            with around():  # which unsets it for the time
                return self.run(operation)
        queue, rounds = self._queue, self.rounds
        if rounds.streams is not None:  # refuse_capture(), inline
            rounds.streams.refuse_capture(operation.header.kind)
        if rounds.wants_reset or not queue.drive_directly(operation):
            self._refuse_reentry()
            self._stamp(operation, blocked=True)
            rounds.enqueue(operation)
            return self._wait(operation)
        try:
            ledger.enter(COLLECTIVE)
            if queue.driver != self._main_thread:  # saves the usual case a call
                self._stamp(operation, blocked=True)
            if not rounds.attempt_directly(operation):
                self._add_waiter(operation)
                rounds.negotiate_instead()
        except BaseException as error:
            self.fail(error, raised=True)
            raise
        finally:
            queue.stop_driving()
            ledger.enter(-COLLECTIVE)
        if operation.done and operation.error is None and not queue.waiters:
            return operation.result
        return self._wait(operation)

    @no_compile
    def submit(self, operation: Operation) -> Operation:
        """Queues the operation and returns at once. It goes on with no further call."""
        self.refuse_capture(operation.header.kind)
        self._detector.note_caller()
        self._stamp(operation, blocked=False)
        self.rounds.enqueue(operation, background=True)
        if self._progress is None:
            self._start_progress_thread()
        return operation

    @no_compile
    def wait(self, operation: Operation) -> Any:
        """Returns a submitted operation's result. On a GPU, the current stream waits for it."""
        self.refuse_capture(operation.header.kind)
        if operation.done:
            return self._wait(operation)
        self._refuse_reentry()
        if not tracing.is_on():
            return self._wait(operation)
        with tracing.span(operation.activity(tracing.Kind.COLLECTIVE)):
            return self._wait(operation)

    def when_done(self, operation: Operation, callback: Callable[[], object]) -> None:
        """Calls back once a submitted operation has ended or failed, at once if it has.

        The callback runs inside a round, so it must not block, raise or communicate.
        """
        self._queue.when_done(operation, callback)

    def withdraw(self, operation: Operation, error: DplError | None = None) -> None:
        """Takes back an operation that has not matched. Only for use inside another one's `run`."""
        reason = error or DplError(f"this {operation.header.kind} was withdrawn")
        self._queue.withdraw(operation, reason)

    def refuse(self, failure: Failure) -> None:
        """Fails the other ranks' operation on `failure.channel`, which this rank cannot come to."""
        if not any(each.header.channel == REFUSAL for each in list(self._queue.pending)):
            header = Header(REFUSAL, REFUSAL, (("rank", self.rank),))
            self.submit(BareRound(header, failure))  # which never matches

    def _wait(self, operation: Operation) -> Any:
        queue = self._queue
        try:
            ledger.enter(COLLECTIVE)
            self._add_waiter(operation)
            while queue.drive_for(operation):
                try:
                    self.rounds.run_next()
                finally:
                    queue.stop_driving()
        except BaseException as error:
            self.fail(error, raised=True)
            raise
        finally:
            queue.remove_waiter(operation)
            ledger.enter(-COLLECTIVE)
        if self.rounds.streams is not None:
            self.rounds.streams.hand_over(operation)
        if operation.error is not None:
            self.failure_raised |= operation.error is queue.broken
            raise operation.error
        return operation.result

    def _add_waiter(self, operation: Operation) -> None:
        if self.rounds.streams is not None:
            operation.awaited_on = cuda.current_stream(self.device)
        operation.awaited_in_backward = _torch.current_task() != -1
        self._queue.add_waiter(operation, self._detector.note_caller())

    def _refuse_reentry(self) -> None:
        if self._queue.driver == threading.get_ident():
            raise DplError(
                "a collective was called while this thread was inside another one, as from a "
                "signal handler. Set a flag there, or use dpl.should_stop()."
            )

    # Threads.

    def _stamp(self, operation: Operation, blocked: bool) -> None:
        if threading.get_ident() != self._main_thread and self.size > 1 and not self._queue.broken:
            self._callers.stamp(operation, blocked)

    def prepare_thread(self) -> None:
        """Selects the rank's GPU and the group's side stream on one of dpl's own threads."""
        if self.rounds.streams is not None:
            self.rounds.streams.prepare_thread()

    def on_side_stream(self) -> AbstractContextManager[object]:
        """Inside, `wait` leaves the script's own stream free to run beside the operation."""
        streams = self.rounds.streams
        return nullcontext() if streams is None else streams.on(streams.side)

    def _start_progress_thread(self) -> None:
        thread = ProgressThread(target=self._make_progress, name="dpl-progress", daemon=True)
        if self._queue.start_once(thread):
            self._progress = thread

    def _make_progress(self) -> None:
        _native.mark_background_thread()
        self.prepare_thread()
        while self._queue.drive_in_background():
            try:
                self.rounds.run_next()
            except BaseException as error:
                self.fail(error)
            finally:
                self._queue.stop_driving()

    # Setting up and ending.

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.rounds.streams is None else self.rounds.streams.device

    def refuse_capture(self, kind: str) -> None:
        """For a call that reads from the GPU before it comes to `run`, which refuses too."""
        if self.rounds.streams is not None:
            self.rounds.streams.refuse_capture(kind)

    def use_gpu(self, device: torch.device, in_long_wait: Callable[[], None]) -> None:
        self._in_long_wait = in_long_wait
        self.rounds.streams = Streams(device)

    def set_join_hook(self, hook: JoinHook | None) -> JoinHook | None:
        """Returns the earlier one."""
        earlier, self.rounds.join_hook = self.rounds.join_hook, hook
        return earlier

    def set_history(self, history: History) -> None:
        self.rounds.set_history(history)

    def request_reset(self) -> None:
        """Makes all ranks rebuild their backends at the group's next operation."""
        self.rounds.wants_reset = True

    def disconnect(self) -> None:
        """Frees the backends, inside an operation's `run`. The next round builds new ones."""
        self.rounds.disconnect()

    def fail(self, error: BaseException, raised: bool = False) -> None:
        """Breaks the group for good, since the other ranks are now somewhere inside a round.

        With `raised`, the caller is about to raise the error in the script.
        """
        self.failure_raised |= raised
        if self._queue.set_broken(error if isinstance(error, DplError) else _interrupted_by(error)):
            self._detector.report_broken(self)
        self._queue.fail_pending()

    def close(self, reason: DplError) -> None:
        """Fails what is pending and frees everything, without waiting for other ranks."""
        self._queue.set_broken(reason)
        self._queue.await_other_driver()
        if self._progress is not None:
            self._progress.join()
        self._queue.fail_pending()
        self.rounds.disconnect(together=False)
        if self.rounds.streams is not None:
            self.rounds.streams.close()

    def disown(self, reason: DplError | None) -> None:
        """Lets go of the parent's threads and GPU objects in a forked child, and frees none."""
        cuda.never_free((self.rounds.streams, self._queue.pending))
        self.rounds.streams = None
        self._queue.restart_after_fork()
        self._progress = None
        if reason is not None:
            self._queue.set_broken(reason)

    # What the backends and the failure detector ask during a wait.

    @property
    def broken(self) -> BaseException | None:
        return self._queue.broken

    @property
    def connected(self) -> bool:
        return self.rounds.comm is not None

    @property
    def urgent(self) -> bool:
        return self._queue.direct is not None or bool(self._queue.waiters)

    @property
    def busy(self) -> bool:
        return bool(self._queue.pending)

    def awaited(self) -> tuple[Operation, bool] | None:
        """The operation that the script waits for, and whether that blocks the whole rank."""
        queue = self._queue
        if (operation := queue.direct) is not None:
            operation.site = operation.site or call_site()
            blocks_rank = self._detector.sole_caller(self._detector.note_caller())
        elif waiters := list(queue.waiters.items()):
            operation, blocks_rank = waiters[0][0], self._detector.sole_caller(waiters[0][1])
        elif operation := next(
            filter(None, (each.watched() for each in list(queue.pending))), None
        ):
            blocks_rank = False
        else:
            return None
        operation.awaited_since = operation.awaited_since or deadline_clock.now()
        return operation, blocks_rank

    def check(self) -> None:
        if self._queue.broken:
            raise self._queue.broken
        self._detector.check(self)
        if self._in_long_wait is not None and (awaited := self.awaited()) and awaited[1]:
            since = awaited[0].awaited_since
            if since is not None and deadline_clock.now() - since > _LONG_WAIT_SECONDS:
                self._in_long_wait()


def _interrupted_by(error: BaseException) -> DplError:
    broken = DplError(
        f"{type(error).__name__} interrupted an operation of this group, so its ranks are out of "
        "step. To go on, call dpl.shutdown() and dpl.init() on all ranks."
    )
    broken.__cause__ = error
    return broken
