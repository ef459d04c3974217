"""Runs the rounds in which a group's ranks agree on their next operation, and then runs that.

The ranks go through numbered rounds together. In each, a rank gives the digest of its oldest
operation. If all digests are equal, which is the steady state, that operation runs. If not, the
ranks exchange all that they have pending, and act on the response of `negotiation.negotiate`.

A rank with nothing pending stays out, since nothing can match without it.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Protocol

from dpl import tracing
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine import inquiry
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.callers import Callers
from dpl.comm.engine.negotiation import REFUSAL, Request, RequestList, Response, negotiate
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.probe import Probe
from dpl.comm.engine.queue import OperationQueue
from dpl.comm.engine.streams import Streams
from dpl.errors import MismatchError

if TYPE_CHECKING:
    from dpl.comm.engine.failure_detector import FailureDetector


class JoinHook(Protocol):
    """Lets a waiting rank take part, with nothing to add, in operations that it did not call."""

    def kinds(self, awaited: Operation, waiting: threading.Thread) -> frozenset[str]:
        """Returns what the rank would shadow while this thread waits. Others may be running."""

    def shadow(self, header: Header, awaited: Operation) -> Operation: ...


class Rounds:
    """Only the queue's driver calls the methods that run a round, so they need no lock.

    Other threads may read the public fields, and set `wants_reset` and `join_hook`.
    """

    def __init__(
        self,
        ranks: tuple[int, ...],
        rank: int,
        queue: OperationQueue,
        callers: Callers,
        detector: "FailureDetector",
        connect: Callable[[], Communicator],
        check: Callable[[], None],
    ) -> None:
        """`check` raises if a wait must end."""
        self.entered = self.finished = 0
        self.generation = 0  # how often the ranks have connected
        self.lacking: dict[Hashable, list[int]] = {}  # by channel, as of the last negotiation
        self.wants_reset = False
        self.comm: Communicator | None = None
        self.streams: Streams | None = None  # on a rank with a GPU
        self.on_gpu: Operation | None = None  # what is being queued there
        self._ranks, self._rank, self._queue, self._detector = ranks, rank, queue, detector
        self._connect, self._check, self._callers = connect, check, callers
        self.join_hook: JoinHook | None = None
        self.history: inquiry.History | None = None
        self._kinds_in_history: frozenset[str] = frozenset()

    def set_history(self, history: inquiry.History) -> None:
        self.history, self._kinds_in_history = history, history.kinds

    def disconnect(self, together: bool = True) -> None:
        comm, self.comm = self.comm, None
        self._queue.set_host(None)
        if comm is not None:
            comm.close(together)

    def enqueue(self, operation: Operation, first: bool = False, background: bool = False) -> None:
        """On the thread that gives the operation, whose line and stream it takes."""
        operation.site = operation.site or call_site()
        if tracing.is_on():
            operation.announced = operation.announced or tracing.now()
        if self.streams is not None and not operation.on_host:
            self.streams.accept(operation, background)
        self._queue.add(operation, first, wake=background)

    def attempt_directly(self, operation: Operation) -> bool:
        """Runs a round for an operation that is not queued.

        If the ranks differ, this queues it and returns False. `negotiate_instead` must then follow.
        """
        assert self.comm is not None
        self.entered += 1
        if self._attempt(operation, self.comm):
            self.finished += 1
            return True
        self.enqueue(operation, first=True)
        return False

    def negotiate_instead(self) -> None:
        assert self.comm is not None
        self._negotiate(self.comm)
        self.finished += 1

    def run_next(self) -> None:
        """One round for the oldest queued operation."""
        oldest = self._queue.oldest()
        self.entered += 1
        if (comm := self.comm) is None:
            comm = self.comm = self._connect()
            self._queue.set_host(comm.host)
            self.generation += 1
        if self.wants_reset:
            comm.host.agree(2 * self._rank)  # no other rank gives this, so all go on to negotiate
            self._negotiate(comm)
        elif not self._attempt(oldest, comm):
            self._negotiate(comm)
        self.finished += 1

    def _attempt(
        self, operation: Operation, comm: Communicator, matched: AllMetadata | None = None
    ) -> bool:
        """Runs and finishes the operation, if it is `matched` already or all digests are equal."""
        try:
            on_host = operation.on_host or (operation.on_host_if_equal and matched is None)
            if self.streams is None or on_host:
                ran = (
                    operation.attempt(comm) if matched is None else operation.execute(comm, matched)
                )
            else:
                ran = self._attempt_on_gpu(self.streams, operation, comm, matched)
            if not ran:
                return False
            if operation.header.kind in self._kinds_in_history and self.history:
                self.history.saw(operation)
        except MismatchError as error:
            operation.error = error
        self._queue.finish(operation)
        return True

    def _attempt_on_gpu(
        self,
        streams: Streams,
        operation: Operation,
        comm: Communicator,
        matched: AllMetadata | None,
    ) -> bool:
        operation.site = operation.site or call_site()
        self.on_gpu = operation
        try:
            if matched is None:
                return streams.run(operation, operation.attempt, comm)
            return streams.run(operation, operation.execute, comm, matched)
        finally:
            self.on_gpu = None

    def _negotiate(self, comm: Communicator) -> None:
        comm.host.listen_for_news()
        heads, waiters = self._queue.heads()
        awaited = {operation.header.channel for operation in waiters if not operation.optional}
        hook = self.join_hook
        offers = {
            kind: operation
            for operation, thread in waiters.items()
            for kind in (hook.kinds(operation, thread) if hook else ())
        }
        own = RequestList(
            [_request(each, channel in awaited) for channel, each in heads.items()],
            all(map(self._detector.sole_caller, waiters.values())),
            frozenset(offers),
            self.wants_reset,
            bool(waiters),
        )
        response = negotiate(everyone := comm.compare(own), self._ranks)
        self.lacking = response.lacking
        self._end_probes(heads.values())
        if response.unexplained:
            inquiry.explain_failures(response, heads, awaited, self.history, comm, self._ranks)
        for channel in response.mixed:
            inquiry.judge_threads(response, heads[channel], self._callers, comm, self._ranks)
        if response.reset:
            self.wants_reset = False
            self.disconnect()
            return
        served, serving_ranks = response.to_serve or (None, ())
        if response.fruitless:
            self._check()
        else:
            self._carry_out(response, heads, comm)
            if hook and served and self._rank in serving_ranks:
                self._enqueue_shadow(served, hook, offers[served.kind])
        # An optional operation gives way to a rank that waits in another, but not to a late one.
        late = {
            channel
            for channel, lacking in response.lacking.items()
            if not any(everyone[rank].is_waiting for rank in lacking)
        }
        optional = [each for key, each in heads.items() if each.optional and key not in late]
        if unmatched := [each for each in optional if not each.done and each.header != served]:
            for operation in unmatched:
                self._queue.finish(operation)
        elif response.fruitless:
            comm.host.await_news()

    def _enqueue_shadow(self, header: Header, hook: JoinHook, awaited: Operation) -> None:
        """A shadow uses the script's tensors, so it runs on the stream of the waiting thread.

        The driver may be another thread, whose stream does not follow the script's work.
        """
        stream = awaited.awaited_on
        with self.streams.on(stream) if self.streams and stream else nullcontext():
            shadow = hook.shadow(header, awaited)
            shadow.any_thread = True
            self.enqueue(shadow, first=True)

    def _end_probes(self, heads: Iterable[Operation]) -> None:
        for probe in heads:
            if isinstance(probe, Probe):
                found = self._rank in self.lacking.get(probe.target, ())
                # Another thread may have given the matching operation during this round.
                probe.result = found and not self._queue.on(probe.target)
                if probe.result or not probe.wanted():
                    self._queue.finish(probe)

    def _carry_out(
        self, response: Response, heads: dict[Hashable, Operation], comm: Communicator
    ) -> None:
        for failure, ranks in response.failed:
            if self._rank in ranks and (operation := heads.pop(failure.channel, None)):
                if failure.cause is not None and failure.channel != REFUSAL:
                    self._detector.break_cycle(failure)
                operation.error = MismatchError(
                    f"{failure.message}\n{failure.advice}".rstrip(), failure.culprits
                )
                self._queue.finish(operation)
        for channel, all_metadata in response.ready:
            # An earlier one may have withdrawn this, or disconnected; on all ranks alike.
            if (operation := heads[channel]) in self._queue.pending and self.comm is comm:
                self._attempt(operation, comm, all_metadata)
            elif self._queue.broken:  # another thread emptied the queue; the peers are in that one
                raise self._queue.broken


def _request(operation: Operation, awaited: bool) -> Request:
    salt = None if operation.any_thread else operation.salt
    return Request(
        operation.header, operation.metadata, operation.site, operation.advice, awaited, salt
    )
