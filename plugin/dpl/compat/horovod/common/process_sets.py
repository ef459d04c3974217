"""Process sets: subsets of the ranks that have collectives of their own."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from dpl.comm.engine.operation import BareRound, Header
from dpl.compat.horovod.adapters import session
from dpl.compat.horovod.adapters.handles import Call
from dpl.compat.horovod.adapters.session import Session


class ProcessSet:
    """A list of ranks, or an mpi4py communicator's. `init` or `add_process_set` registers it."""

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.mpi_comm: Any = None
        self.ranks: list[int] = []
        self._registered: tuple[Session, int] | None = None
        if session.is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        given: list[Any] = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else [None]
        if not all(isinstance(rank, Integral) for rank in given):
            raise ValueError(f"expected a list of ranks or a communicator, not {ranks_or_comm!r}")
        self.ranks = sorted(map(int, given))

    @property
    def process_set_id(self) -> int | None:
        if self is global_process_set:
            return 0
        if self._registered is not None and self._registered[0] is session.active():
            return self._registered[1]
        return None

    def size(self) -> int | None:
        return None if self.included() is None else len(self.ranks)

    def rank(self) -> int | None:
        """Returns this process's number within the set."""
        if self.included() is None:
            return None
        if not self.included():
            raise ValueError(f"rank {session.for_query().scheduler.rank} is not in {self}")
        return self.ranks.index(session.for_query().scheduler.rank)

    def included(self) -> bool | None:
        if self.process_set_id is None:
            return None
        return session.for_query().scheduler.rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProcessSet":
        return self


global_process_set = ProcessSet([])


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Registers a process set. Every rank calls this, member or not, in the same order."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    register(_dynamic_session(), [added])
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Removes a process set. Every rank calls this, member or not, in the same order."""
    current = _dynamic_session()
    if not (id := process_set.process_set_id):
        return False
    header = Header("hvd.process_sets", "hvd.remove_process_set", (("id", id),))
    current.handles.run(Call(current.scheduler, BareRound(header)))
    current.remove_group(id)
    process_set._registered = None
    return True


def _dynamic_session() -> Session:
    current = session.for_query()
    if not current.dynamic:
        raise ValueError(
            'to add or remove process sets, call hvd.init(process_sets="dynamic") or set '
            "HOROVOD_DYNAMIC_PROCESS_SETS=1"
        )
    return current


def register(current: Session, sets: Sequence[ProcessSet]) -> None:
    """Registers the sets on all ranks. Communicators that differ, as from a split, all count."""
    scheduler = current.scheduler
    for each in sets:
        if each.mpi_comm is not None:
            each.ranks = sorted(map(scheduler.ranks.index, session.members_of(each.mpi_comm)))
    listed = tuple(tuple(each.ranks) for each in sets if each.mpi_comm is None)
    spanned = tuple(tuple(each.ranks) for each in sets if each.mpi_comm is not None)
    header = Header("hvd.process_sets", "hvd.add_process_set", (("ranks", listed),))
    everybodys = current.handles.run(Call(scheduler, BareRound(header, spanned)))

    for place, ranks in enumerate(listed):
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= scheduler.size:
            raise ValueError(
                f"a process set needs distinct ranks from 0 to {scheduler.size - 1}, "
                f"not {list(ranks)}"
            )
        if ranks in listed[:place] or current.id_of(ranks) is not None:
            raise ValueError(f"a process set of the ranks {list(ranks)} exists already")
    for ranks in (*listed, *(ranks for given in everybodys for ranks in given)):
        if ranks and current.id_of(ranks) is None:
            current.add_group(ranks)
    for each in sets:
        if (id := current.id_of(each.ranks)) is not None:
            each._registered = current, id
