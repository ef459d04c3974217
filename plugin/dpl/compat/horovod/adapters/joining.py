"""hvd.join(): a rank that has run out of data serves the others until all have."""

import contextlib
import threading
import time

from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, BareRound, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.compat.horovod.adapters import exchanges, gradients, reductions
from dpl.compat.horovod.adapters.session import Session
from dpl.errors import MismatchError
from dpl.train import sums

_KINDS = exchanges.NOT_WITH_JOINED_RANKS | {
    reductions.ALLREDUCE,
    exchanges.SPARSE,
    gradients.KIND,
    "batch_norm",
}


class _JoinHook:
    def __init__(self, scheduler: GroupScheduler) -> None:
        self._scheduler = scheduler
        self.served = 0

    def kinds(self, awaited: Operation, waiting: threading.Thread) -> frozenset[str]:
        return _KINDS

    def shadow(self, header: Header, awaited: Operation) -> Operation:
        self.served += 1
        if header.kind == reductions.ALLREDUCE:
            return reductions.add_zeros(header, self._scheduler.size)
        if header.kind == exchanges.SPARSE:
            return exchanges.add_no_entries(self._scheduler, header)
        if header.kind == gradients.KIND:
            return gradients.hold_nothing(header)
        if header.kind == "batch_norm":
            return sums.add_zeros(self._scheduler, header)
        return BareRound(header, exchanges.JOINED)  # which makes it fail on the other ranks


def join(session: Session) -> int:
    """Serves the other ranks until all have joined, and returns the one that came last."""
    scheduler, hook, arrival = session.scheduler, _JoinHook(session.scheduler), time.monotonic()

    def compare(comm: Communicator, all_metadata: AllMetadata) -> list[tuple[int, float, bool]]:
        # The hosts' clocks differ, but they can tell who has waited least.
        waited = time.monotonic() - arrival
        return comm.compare((hook.served, waited, bool(session.handles.unfinished(scheduler))))

    earlier = scheduler.set_join_hook(hook)
    try:
        last = None
        while True:
            operation = Operation(Header("hvd.join", "hvd.join"), compare)
            operation.advice = "A rank in hvd.join() takes part in all-reduces only."
            try:
                reports = scheduler.run(operation)
            except MismatchError:  # the others' call has failed; they may yet join
                continue
            last = reports.index(min(reports)) if last is None else last
            owing = [rank for rank, (*_, unfinished) in enumerate(reports) if unfinished]
            if not owing:
                return int(last)
            # Left pending, these would match operations that come after the join.
            for unfinished in (
                session.handles.unfinished(scheduler) if scheduler.rank == owing[0] else ()
            ):
                with contextlib.suppress(MismatchError):
                    scheduler.wait(unfinished)
    finally:
        scheduler.set_join_hook(earlier)
        session.epoch = object()
