"""Starts and ends this process's engine, and holds its groups and their schedulers."""

import atexit
import gc
import itertools
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from operator import index
from typing import Any

import torch

from dpl.comm import cuda
from dpl.comm.backends.base import Backend, HostBackend
from dpl.comm.backends.communicator import Communicator, Counters
from dpl.comm.backends.connect import Connector
from dpl.comm.backends.solo import SoloBackend
from dpl.comm.builders import by_rank
from dpl.comm.engine.failure_detector import FailureDetector
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.rounds import JoinHook
from dpl.comm.engine.scheduler import WORLD_KEY, GroupScheduler
from dpl.comm.gpu import placement
from dpl.comm.gpu.device import RankGpu, take_gpu, wants_nccl
from dpl.comm.gpu.exits import end_process
from dpl.comm.heap import keep_heap
from dpl.comm.job import JobInfo, at_exit, join_job
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError, PeerError, name_ranks
from dpl_launcher.runtime import env_vars, reporting

BACKENDS = ("auto", "shm", "mpi", "gloo", "nccl")
USER = "user"  # the channel of the script's own calls
_TAG_OF_LARGER_SETS = -1  # they connect one at a time, so they can share it


class Group:
    """A set of the job's ranks, for the `group` argument of dpl's calls.

    Only `dpl.new_group` makes one. It lasts until its `free()`, or `dpl.shutdown()`.

    Attributes:
        ranks: The members' global ranks, as a tuple in rising order.

    Example:
        group = dpl.new_group([1, 0])
        assert group.ranks == (0, 1)
    """

    def __init__(self, ranks: tuple[int, ...], scheduler: GroupScheduler | None) -> None:
        self.ranks = ranks
        self._scheduler = scheduler

    @no_compile
    def free(self) -> None:
        """Ends the group, and frees its shared memory and its communicators.

        Collective over the group's members. On other ranks, and the second time, it does nothing.

        Example:
            for step in range(3):
                group = dpl.new_group(range(dpl.size()))
                dpl.barrier(group=group)
                group.free()
        """
        if self._scheduler is not None and _engine is not None:
            _engine.free(self._scheduler, DplError(f"{self} has been freed"))

    def __repr__(self) -> str:
        return f"<dpl group of {name_ranks(self.ranks)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self


class Engine:
    def __init__(self, job: JobInfo, choice: str, session: int) -> None:
        self.job, self.choice, self.counters = job, choice, Counters()
        self.schedulers: dict[Hashable, GroupScheduler] = {}
        self.gpu: RankGpu | None = None
        self.forked = False
        self._detector = FailureDetector(
            job, session, lambda: list(self.schedulers.values()), self._scheduler_for
        )
        self._group_numbers = itertools.count(WORLD_KEY)
        self._freed: list[GroupScheduler] = []
        self._lock = threading.Lock()
        self._connector = Connector(job, choice, session) if job.size > 1 else None
        self.world = self.add_group(tuple(range(job.size)))
        assert self.world._scheduler is not None
        self.scheduler = self.world._scheduler

    def meet(self) -> None:
        """Compares the ranks' GPUs, as their first operation, and takes this rank's."""
        info = placement.probe_gpu(self.job, wants_nccl(self.choice, self.job))
        infos = self.scheduler.run(Operation(Header(USER, "init"), _metadata_by_rank, info))
        self.gpu = take_gpu(infos, self.choice, self.job, self._detector)
        self._give_streams(self.scheduler)
        if self.gpu is None and self.job.network == "gloo" and not reporting.supervised():
            keep_heap()

    @property
    def backend_name(self) -> str:
        if self.gpu is not None and self.gpu.watchdog is not None:
            return "nccl"
        choice = self._connector.choice if self._connector else self.choice
        return "shm" if choice == "auto" else choice

    def add_group(self, ranks: tuple[int, ...]) -> Group:
        """Makes a group. Every rank, member or not, adds the same groups in the same order."""
        number = next(self._group_numbers)
        self._forget_freed()
        if self.job.rank not in ranks:
            return Group(ranks, None)
        return Group(ranks, self._add_scheduler(number, ranks, tag=self.job.size + number))

    def free(self, scheduler: GroupScheduler, reason: DplError) -> None:
        """Ends a group, together with its other members."""
        if self.schedulers.get(scheduler.key) is not scheduler or scheduler in self._freed:
            return
        if not scheduler.broken:
            _disconnect_together(scheduler, kind="free")
        scheduler.close(reason)
        self._freed.append(scheduler)

    def unfreed(self) -> list[GroupScheduler]:
        return [each for each in list(self.schedulers.values()) if each not in self._freed]

    def _forget_freed(self) -> None:
        """Runs after a call of the whole job. Until then, a member may still be in `free`."""
        while self._freed:
            key = self._freed.pop().key
            del self.schedulers[key]
            self._detector.forget(key)
            if self._connector is not None and isinstance(key, int):
                self._connector.forget(self.job.size + key)

    def pair(self, peer: int) -> GroupScheduler:
        """Returns the scheduler of this rank and one other, which needs no call from the rest."""
        if self.forked:
            raise DplError(_FORKED)
        return self._scheduler_for(tuple(sorted((self.job.rank, peer))))

    def among(self, ranks: tuple[int, ...]) -> GroupScheduler:
        """Does as `pair` for any ranks, in rising order. The first operation must block."""
        if self.forked:
            raise DplError(_FORKED)
        return self.scheduler if len(ranks) == self.job.size else self._scheduler_for(ranks)

    def _scheduler_for(self, key: Hashable) -> GroupScheduler:
        with self._lock:
            if key not in self.schedulers:
                assert isinstance(key, tuple)
                tag = sum(key) % self.job.size if len(key) == 2 else _TAG_OF_LARGER_SETS
                self._add_scheduler(key, key, tag)
            return self.schedulers[key]

    def _add_scheduler(self, key: Hashable, ranks: tuple[int, ...], tag: int) -> GroupScheduler:
        rank, connect = ranks.index(self.job.rank), partial(self._connect, tag)
        hooks = _world_join_hooks if key == WORLD_KEY else []
        scheduler = GroupScheduler(key, ranks, rank, connect, self._detector, hooks)
        self._give_streams(scheduler)
        self.schedulers[key] = scheduler
        return scheduler

    def _give_streams(self, scheduler: GroupScheduler) -> None:
        if self.gpu is not None:
            scheduler.use_gpu(self.gpu.device, self.gpu.launch_order.keep_promise)

    def _connect(self, tag: int, scheduler: GroupScheduler) -> Communicator:
        host: HostBackend
        if self._connector is None or scheduler.size == 1:
            host = SoloBackend()
        else:
            host = self._connector.connect(scheduler.ranks, tag, scheduler)
        return Communicator(host, self.counters, partial(self._backend_on, host, scheduler))

    def _backend_on(
        self, host: HostBackend, scheduler: GroupScheduler, device: torch.device
    ) -> Backend:
        if self.gpu is None or device != self.gpu.device:
            own = "the CPU" if self.gpu is None else self.gpu.device
            raise ValueError(
                f"rank {self.job.rank} has a tensor on {device}, but its device is {own}; "
                "move tensors with .to(dpl.device())"
            )
        return self.gpu.backend(host, scheduler)

    def close(self) -> None:
        if self.gpu is not None:
            with suppress(DplError):  # the watchdog's fault, which is raised below
                self.gpu.launch_order.keep_promise()
        for scheduler in list(self.schedulers.values()):
            if isinstance(scheduler.broken, PeerError):
                self.job.blamed.update(scheduler.broken.ranks)
            scheduler.close(DplError("dpl.shutdown() has ended this group"))
            self.job.cut_short |= scheduler.rounds.finished < scheduler.rounds.entered
        self._detector.report_leaving()
        if self._connector is not None:
            self._connector.close()
        if self.gpu is not None and (watchdog := self.gpu.watchdog) is not None:
            watchdog.close()
            if watchdog.fault and not any(
                scheduler.failure_raised for scheduler in self.schedulers.values()
            ):
                raise watchdog.fault


_engine: Engine | None = None
after_init: list[Callable[[], None]] = []  # for the layers above this one
_log = logging.getLogger(__name__)
_sessions = itertools.count()
_world_join_hooks: list[JoinHook] = []  # kept, so that a wrapped optimizer outlasts shutdown()


def engine() -> Engine:
    if _engine is None:
        raise DplError("call dpl.init() first")
    return _engine


def is_initialized() -> bool:
    """Tells whether `dpl.init()` has been called, and `dpl.shutdown()` has not followed.

    Not collective.

    Returns:
        True between those two calls.

    Example:
        if not dpl.is_initialized():
            dpl.init()
    """
    return _engine is not None


def scheduler_of(group: Group | None) -> GroupScheduler:
    if group is None:
        return (_engine or engine()).scheduler
    if not isinstance(group, Group):
        raise TypeError(f"group must come from dpl.new_group(), not be a {type(group).__name__}")
    if group._scheduler is None:
        raise ValueError(f"rank {rank()} is not in {group}")
    return group._scheduler


def init(backend: str = "auto") -> None:
    """Joins the job, and chooses this rank's device.

    Collective. It joins the processes of `dpl-run`, `mpirun`, `srun` or `torchrun`, or those that
    `RANK`, `WORLD_SIZE` and `MASTER_ADDR` describe. Without a launcher the world size is 1.
    A second call changes nothing, and raises if it names another backend.

    Args:
        backend: How data moves: `"auto"`, `"shm"`, `"mpi"`, `"gloo"` or `"nccl"`. With `"auto"`,
            the variable `DPL_BACKEND` decides, if it is set. A backend asked for by name works or
            raises.

    Example:
        dpl.init()
        model = Net().to(dpl.device())
    """
    global _engine
    choice = backend.strip().lower()
    if choice == "auto":
        choice = os.environ.get(env_vars.BACKEND, "").strip().lower() or "auto"
    if choice not in BACKENDS:
        raise ValueError(f"unknown backend {choice!r}; choose from {', '.join(BACKENDS)}")
    if _engine is not None and _engine.job.pid != os.getpid() and join_job() is not _engine.job:
        _engine = None  # a world of one has forked the ranks of a job
    if _engine is not None:
        if backend != "auto" and choice not in (_engine.choice, _engine.backend_name):
            raise DplError(f"dpl runs on {_engine.backend_name!r}; call dpl.shutdown() first")
        return
    job = join_job()
    if job.size > 1 and job.pid != os.getpid():
        raise DplError(_FORKED)
    _engine = Engine(job, choice, next(_sessions))
    at_exit(_shut_down_at_exit)
    try:
        _engine.meet()
        _log.info(
            "rank %d of %d runs on %s, backend %s", job.rank, job.size, device(), stats()["backend"]
        )
        for hook in after_init:
            hook()
    except BaseException:
        shutdown()
        raise


def shutdown() -> None:
    """Leaves the job, and ends all its groups on this rank.

    Not collective: it does not wait for the other ranks, except for up to 10 seconds to close NCCL.
    It is called at exit. `dpl.init()` on all ranks may follow.

    Example:
        dpl.shutdown()
        dpl.init()  # a fresh start, as after a PeerError
    """
    global _engine
    ending, _engine = _engine, None
    atexit.unregister(_shut_down_at_exit)
    if ending is not None and ending.job.pid == os.getpid() and not ending.job.finalized:
        ending.close()


def _shut_down_at_exit() -> None:
    try:
        shutdown()
    except DplError as fault:  # Python would print it, and exit with status 0
        end_process(fault)


def rank(group: Group | None = None) -> int:
    """Returns this process's number in the job, or in a group.

    Not collective.

    Args:
        group: A group that this rank is in. By default, the whole job.

    Returns:
        A number from 0 to `dpl.size(group) - 1`.

    Example:
        if dpl.rank() == 0:
            print("printed once")
    """
    return scheduler_of(group).rank


def size(group: Group | None = None) -> int:
    """Returns the world size, or the number of ranks in a group.

    Not collective.

    Args:
        group: Any group, even one that this rank is not in. By default, the whole job.

    Returns:
        The number of ranks.

    Example:
        own_files = ["a.txt", "b.txt", "c.txt"][dpl.rank() :: dpl.size()]
    """
    return len(group.ranks) if isinstance(group, Group) else scheduler_of(group).size


def local_rank() -> int:
    """Returns this process's number among the ranks of its host.

    Not collective.

    Returns:
        A number from 0 to `dpl.local_size() - 1`.

    Example:
        if dpl.local_rank() == 0:
            print("printed once on each host")
    """
    return engine().job.local_rank


def local_size() -> int:
    """Returns the number of ranks on this host.

    Not collective.

    Returns:
        That number, this rank included.

    Example:
        on_one_host = dpl.local_size() == dpl.size()
    """
    return engine().job.local_size


def device() -> torch.device:
    """Returns the device that this rank trains on.

    Not collective.

    Returns:
        This rank's GPU, or the CPU if it has none.

    Example:
        model = Net().to(dpl.device())
    """
    gpu = engine().gpu
    return torch.device("cpu") if gpu is None else gpu.device


@no_compile
def new_group(ranks: Iterable[int]) -> Group:
    """Makes a group of some of the job's ranks.

    Collective over the whole job: every rank calls it with the same ranks, member or not.

    Args:
        ranks: Distinct global ranks, in any order. The group numbers them in rising order.

    Returns:
        The group. Only its members can communicate in it.

    Example:
        even = dpl.new_group(range(0, dpl.size(), 2))
        if dpl.rank() in even.ranks:
            dpl.barrier(group=even)
    """
    members = tuple(sorted(map(index, ranks)))
    if not members or len(set(members)) < len(members) or members[0] < 0 or members[-1] >= size():
        raise ValueError(
            f"a group needs distinct ranks from 0 to {size() - 1}, not {list(members)}"
        )
    header = Header(USER, "new_group", (("ranks", members),))
    group: Group = scheduler_of(None).run(Operation(header, lambda *_: engine().add_group(members)))
    return group


@no_compile
def reset() -> None:
    """Frees all communicators; the next use of each builds it again.

    Collective over the whole job. Groups and wrapped optimizers stay usable.

    Example:
        dpl.reset()
        dpl.barrier()  # connects again
    """
    current = engine()
    schedulers = current.unfreed()
    pairs = [scheduler for scheduler in schedulers if isinstance(scheduler.key, tuple)]
    connected = tuple(pair.ranks for pair in pairs if pair.connected)
    theirs = _disconnect_together(current.scheduler, connected)
    for scheduler in schedulers:
        if scheduler is not current.scheduler and scheduler not in pairs:
            _disconnect_together(scheduler)
    for pair in sorted(pairs, key=lambda pair: pair.ranks):
        if all(pair.ranks in theirs[rank] for rank in pair.ranks):
            _disconnect_together(pair)
        elif pair.connected:
            pair.request_reset()  # the other side is still connecting


def stats() -> dict[str, Any]:
    """Returns this rank's backend, and counts of its communication since `dpl.init()`.

    Not collective.

    Returns:
        A dict. `backend` is the backend's name, `collectives` counts the transfers, `bytes_sent` is
        the payload that this rank gave to them, and `generation` is how often communicators were
        built.

    Example:
        before = dpl.stats()["bytes_sent"]
        dpl.allreduce(torch.ones(256))
        assert dpl.stats()["bytes_sent"] - before == 1024
    """
    current = engine()
    return {
        "backend": current.backend_name,
        "collectives": current.counters.collectives,
        "bytes_sent": current.counters.bytes_sent,
        "generation": max(
            scheduler.rounds.generation for scheduler in list(current.schedulers.values())
        ),
    }


def _metadata_by_rank(comm: Communicator, all_metadata: AllMetadata) -> list[Any]:
    return by_rank(all_metadata)


def _disconnect_together(
    scheduler: GroupScheduler, metadata: Hashable = None, kind: str = "reset"
) -> list[Any]:
    def run(comm: Communicator, all_metadata: AllMetadata) -> list[Any]:
        scheduler.disconnect()
        return by_rank(all_metadata)

    all_metadata: list[Any] = scheduler.run(Operation(Header(USER, kind), run, metadata))
    return all_metadata


_FORKED = "a forked child of a rank, such as a loader worker, cannot communicate"


def _disown_after_fork() -> None:
    if _engine is None:
        return
    _engine.forked = _engine.job.size > 1
    for scheduler in _engine.schedulers.values():
        scheduler.disown(DplError(_FORKED) if _engine.forked else None)
    if _engine.gpu is not None:
        cuda.never_free(_engine)
        gc.freeze()  # the parent's garbage may hold GPU tensors too


os.register_at_fork(after_in_child=_disown_after_fork)
