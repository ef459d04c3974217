"""The engine of this process, from init() to shutdown(): its groups and their lanes."""

import atexit
import itertools
import os
import threading
from collections.abc import Hashable, Iterable
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any

import torch

from dpl.comm.backend import Waiter
from dpl.comm.communicator import Communicator, Counters
from dpl.comm.errors import DplError, name_ranks
from dpl.comm.job import Job, this_job
from dpl.comm.lane import Lane, StandIn
from dpl.comm.operation import Header, Notes, Operation
from dpl.comm.solo import SoloBackend
from dpl.comm.watch import Watch

if TYPE_CHECKING:
    from dpl.comm.connect import Connector

BACKENDS = ("auto", "shm", "mpi", "nccl")
USER = "user"  # the channel of the script's own calls


class Group:
    """Some of the job's ranks, as made by `new_group`. `ranks` lists them in rising order."""

    def __init__(self, ranks: tuple[int, ...], lane: Lane | None) -> None:
        self.ranks = ranks
        self._lane = lane

    def __repr__(self) -> str:
        return f"<dpl group of {name_ranks(self.ranks)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self


class Engine:
    def __init__(self, job: Job, choice: str, session: int) -> None:
        self.job, self.choice, self.counters = job, choice, Counters()
        self.lanes: dict[Hashable, Lane] = {}
        self._watch = Watch(job, session, lambda: list(self.lanes.values()), self._lane_for)
        self._group_numbers = itertools.count()
        self._lock = threading.Lock()
        self._connector: Connector | None = None
        if job.size > 1:
            from dpl.comm import connect  # imports mpi4py, which a world of one does without

            self._connector = connect.Connector(job, choice)
        self.world = self.add_group(tuple(range(job.size)))
        assert self.world._lane is not None
        self.lane = self.world._lane
        self.lane.stand_ins = _world_stand_ins

    @property
    def backend_name(self) -> str:
        choice = self._connector.choice if self._connector else self.choice
        return "shm" if choice == "auto" else choice

    def add_group(self, ranks: tuple[int, ...]) -> Group:
        """Every rank calls this, member or not, with the same groups in the same order."""
        number = next(self._group_numbers)
        if self.job.rank not in ranks:
            return Group(ranks, None)
        return Group(ranks, self._add_lane(number, ranks, tag=self.job.size + number))

    def pair(self, peer: int) -> Lane:
        """The lane between this rank and one other, which needs no call from the rest."""
        return self._lane_for(tuple(sorted((self.job.rank, peer))))

    def _lane_for(self, key: Hashable) -> Lane:
        with self._lock:
            if key not in self.lanes:
                assert isinstance(key, tuple)
                self._add_lane(key, key, tag=sum(key) % self.job.size)
            return self.lanes[key]

    def _add_lane(self, key: Hashable, ranks: tuple[int, ...], tag: int) -> Lane:
        connect = partial(self._connect, ranks, tag)
        self.lanes[key] = Lane(key, ranks, ranks.index(self.job.rank), connect, self._watch)
        return self.lanes[key]

    def _connect(self, ranks: tuple[int, ...], tag: int, waiter: Waiter) -> Communicator:
        if self._connector is None or len(ranks) == 1:
            return Communicator(SoloBackend(), self.counters)
        return Communicator(self._connector.connect(ranks, tag, waiter), self.counters)

    def close(self) -> None:
        for lane in list(self.lanes.values()):
            lane.close(DplError("dpl.shutdown() has ended this group"))
        self._watch.report_leaving()
        if self._connector is not None:
            self._connector.close()


_engine: Engine | None = None
_sessions = itertools.count()
_world_stand_ins: list[StandIn] = []  # kept, so that a wrapped optimizer outlasts shutdown()


def engine() -> Engine:
    if _engine is None:
        raise DplError("call dpl.init() first")
    return _engine


def is_initialized() -> bool:
    return _engine is not None


def lane_of(group: Group | None) -> Lane:
    if group is None:
        return (_engine or engine()).lane
    if not isinstance(group, Group):
        raise TypeError(f"group must come from dpl.new_group(), not be a {type(group).__name__}")
    if group._lane is None:
        raise ValueError(f"rank {rank()} is not in {group}")
    return group._lane


def init(backend: str = "auto") -> None:
    """Joins the job. With `backend="auto"`, DPL_BACKEND decides. A second call changes nothing."""
    global _engine
    choice = backend.strip().lower()
    if choice == "auto":
        choice = os.environ.get("DPL_BACKEND", "").strip().lower() or "auto"
    if choice not in BACKENDS:
        raise ValueError(f"unknown backend {choice!r}; choose from {', '.join(BACKENDS)}")
    if _engine is not None:
        if backend != "auto" and choice not in (_engine.choice, _engine.backend_name):
            raise DplError(f"dpl runs on {_engine.backend_name!r}; call dpl.shutdown() first")
        return
    if choice == "nccl":
        raise DplError("the backend 'nccl' is not available")
    job = this_job()
    if job.size > 1 and job.pid != os.getpid():
        raise DplError(_FORKED)
    _engine = Engine(job, choice, next(_sessions))
    atexit.register(shutdown)
    try:
        _engine.lane.run(Operation(Header(USER, "init"), _do_nothing))
    except BaseException:
        shutdown()
        raise


def shutdown() -> None:
    """Leaves the job, without waiting for the other ranks. init() may follow."""
    global _engine
    ending, _engine = _engine, None
    atexit.unregister(shutdown)
    if ending is not None and ending.job.pid == os.getpid() and not ending.job.finalized:
        ending.close()


def rank(group: Group | None = None) -> int:
    """This process's number in the job, or in `group`."""
    return lane_of(group).rank


def size(group: Group | None = None) -> int:
    """How many ranks the job has, or `group`."""
    return len(group.ranks) if isinstance(group, Group) else lane_of(group).size


def local_rank() -> int:
    """This process's number among the ranks of its host."""
    return engine().job.local_rank


def local_size() -> int:
    """How many ranks this host has."""
    return engine().job.local_size


def device() -> torch.device:
    """This rank's GPU, else the CPU."""
    engine()
    return torch.device("cpu")


def new_group(ranks: Iterable[int]) -> Group:
    """Every rank calls this with the same ranks, whether or not it is one of them."""
    members = tuple(sorted(map(index, ranks)))
    if not members or len(set(members)) < len(members) or members[0] < 0 or members[-1] >= size():
        raise ValueError(
            f"a group needs distinct ranks from 0 to {size() - 1}, not {list(members)}"
        )
    header = Header(USER, "new_group", (("ranks", members),))
    group: Group = lane_of(None).run(Operation(header, lambda *_: engine().add_group(members)))
    return group


def reset() -> None:
    """Collective: frees all communicators. The next use builds them again."""
    for key, lane in list(engine().lanes.items()):
        if isinstance(key, int):
            lane.run(Operation(Header(USER, "reset"), partial(_disconnect, lane)))
        else:
            lane.wants_reset = True  # a pair may exist on one side only, so far


def stats() -> dict[str, Any]:
    """What this rank has done since init()."""
    current = engine()
    return {
        "backend": current.backend_name,
        "collectives": current.counters.collectives,
        "bytes_sent": current.counters.bytes_sent,
        "generation": max(lane.generation for lane in list(current.lanes.values())),
    }


def _do_nothing(comm: Communicator, notes: Notes) -> None:
    pass


def _disconnect(lane: Lane, comm: Communicator, notes: Notes) -> None:
    lane.disconnect()


_FORKED = "a forked child of a rank, such as a loader worker, cannot communicate"


def _disown_after_fork() -> None:
    if _engine is not None and _engine.job.size > 1:
        for lane in _engine.lanes.values():
            lane.disown(DplError(_FORKED))


os.register_at_fork(after_in_child=_disown_after_fork)
