"""Holds the world, its process sets and the handles, from hvd.init() to hvd.shutdown()."""

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from dpl.comm import world
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.compat.horovod.adapters.errors import HorovodInternalError
from dpl.compat.horovod.adapters.handles import Handles
from dpl.errors import DplError

_NOT_STARTED = "Horovod has not been initialized; use hvd.init()."


class RankSet(Protocol):
    """What this package needs of a `ProcessSet`, which is built on top of it."""

    ranks: list[int]

    @property
    def process_set_id(self) -> int | None: ...


class Session:
    def __init__(self, members: Sequence[int] | None, dynamic: bool) -> None:
        """`members` are dpl's ranks, in the order in which Horovod is to number them."""
        self.engine = world.engine()
        self.dynamic = dynamic  # may process sets be added and removed?
        self.handles = Handles()
        self.epoch = object()  # replaced by each join, after which work in flight is stale
        self.group = self.engine.world
        if members is not None and tuple(members) != self.group.ranks:
            self.group = self.engine.add_group(tuple(members))
        self.scheduler = world.scheduler_of(self.group)
        self.groups = {0: self.group}  # by process set id

        # Each rank's host, and its number among that host's ranks.
        self.hosts = [self.engine.job.hosts[rank] for rank in self.scheduler.ranks]
        counters = {host: itertools.count() for host in self.hosts}
        self.local_ranks = [next(counters[host]) for host in self.hosts]
        self.host_sizes = Counter(self.hosts)

    def id_of(self, ranks: Sequence[int]) -> int | None:
        wanted = self._members(ranks)
        return next((id for id, group in self.groups.items() if group.ranks == wanted), None)

    def add_group(self, ranks: Sequence[int]) -> int:
        id = next(id for id in itertools.count() if id not in self.groups)
        self.groups[id] = self.engine.add_group(self._members(ranks))
        return id

    def remove_group(self, id: int) -> None:
        if (scheduler := self.groups.pop(id)._scheduler) is not None:
            self.engine.free(scheduler, DplError("this process set has been removed"))

    def _members(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.scheduler.ranks[rank] for rank in ranks)


_current: Session | None = None


def begin(members: Sequence[int] | None, dynamic: bool) -> Session:
    global _current
    _current = Session(members, dynamic)
    return _current


def active() -> Session | None:
    """Returns the current session, if there is one. dpl.shutdown() ends it too."""
    if _current is not None and world.is_initialized() and world.engine() is _current.engine:
        return _current
    return None


def for_query() -> Session:
    if (session := active()) is None:
        raise ValueError(_NOT_STARTED)
    return session


def for_collective() -> Session:
    if (session := active()) is None:
        raise HorovodInternalError(_NOT_STARTED)
    return session


def scheduler_of(process_set: RankSet) -> GroupScheduler:
    """Returns the set's scheduler, or raises if this rank may not call its collectives."""
    session = for_collective()
    if not hasattr(process_set, "process_set_id"):
        raise ValueError(f"process_set must be a ProcessSet, not a {type(process_set).__name__}")
    if (id := process_set.process_set_id) is None:
        raise ValueError(
            f"{process_set} is not registered; give it to hvd.init() or hvd.add_process_set()"
        )
    if (scheduler := session.groups[id]._scheduler) is None:
        raise ValueError(f"rank {session.scheduler.rank} is not in {process_set}")
    return scheduler


def index_of_root(root_rank: int, process_set: RankSet) -> int:
    if root_rank not in process_set.ranks:
        raise ValueError(f"root_rank {root_rank} is not in {process_set}")
    return process_set.ranks.index(root_rank)


def is_communicator(value: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


def members_of(comm: Any) -> list[int]:
    """Lists an mpi4py communicator's ranks, as dpl numbers them."""
    mpi = sys.modules["mpi4py.MPI"]
    if comm == mpi.COMM_NULL:
        return []
    own, everyone = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    members = list(own.Translate_ranks(range(comm.size), everyone))
    own.Free()
    everyone.Free()
    return members
