"""hvd.join(): a rank that has run out of data serves the others until all have."""

import contextlib
import time

from dpl.comm.communicator import Communicator
from dpl.comm.errors import MismatchError
from dpl.comm.lane import Lane
from dpl.comm.operation import Header, Notes, Operation
from dpl.compat.horovod.engine import exchanges, gradients, reductions
from dpl.compat.horovod.engine.session import Session
from dpl.train import sums

_KINDS = exchanges.NOT_WITH_JOINED_RANKS | {
    reductions.ALLREDUCE,
    exchanges.SPARSE,
    gradients.KIND,
    "batch_norm",
}


class _StandIn:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self.served = 0

    def kinds(self) -> frozenset[str]:
        return _KINDS

    def mirror(self, header: Header) -> Operation:
        self.served += 1
        if header.kind == reductions.ALLREDUCE:
            return reductions.add_zeros(header, self._lane.size)
        if header.kind == exchanges.SPARSE:
            return exchanges.add_no_entries(self._lane, header)
        if header.kind == gradients.KIND:
            return gradients.hold_nothing(header)
        if header.kind == "batch_norm":
            return sums.add_zeros(self._lane, header)
        return exchanges.decline(header)


def join(session: Session) -> int:
    """Returns the rank that came last."""
    lane, stand_in, arrival = session.lane, _StandIn(session.lane), time.monotonic()

    def compare(comm: Communicator, notes: Notes) -> list[tuple[int, float, bool]]:
        # The hosts' clocks differ, but they can tell who has waited least.
        waited = time.monotonic() - arrival
        return comm.compare((stand_in.served, waited, bool(session.handles.unfinished(lane))))

    lane.stand_ins.insert(0, stand_in)
    try:
        last = None
        while True:
            operation = Operation(Header("hvd.join", "hvd.join"), compare)
            operation.advice = "A rank in hvd.join() takes part in all-reduces only."
            try:
                reports = lane.run(operation)
            except MismatchError:  # the others' call has failed; they may yet join
                continue
            last = reports.index(min(reports)) if last is None else last
            owing = [rank for rank, (*_, unfinished) in enumerate(reports) if unfinished]
            if not owing:
                return int(last)
            # Left pending, these would match operations that come after the join.
            for unfinished in session.handles.unfinished(lane) if lane.rank == owing[0] else ():
                with contextlib.suppress(MismatchError):
                    lane.wait(unfinished)
    finally:
        lane.stand_ins.remove(stand_in)
        session.epoch = object()
