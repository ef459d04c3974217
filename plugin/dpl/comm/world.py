"""Starts and ends this process's engine, and answers the script's questions about the job."""

import atexit
import itertools
import logging
import os
from collections.abc import Iterable
from operator import index
from typing import Any

import torch

from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.gpu.exits import end_process
from dpl.comm.job import at_exit, join_job
from dpl.comm.no_compile import no_compile
from dpl.comm.session import FORKED, Engine
from dpl.comm.session import USER as USER
from dpl.comm.session import Group as Group
from dpl.errors import DplError
from dpl_launcher.runtime import env_vars

BACKENDS = ("auto", "shm", "mpi", "gloo", "nccl")


_engine: Engine | None = None
_log = logging.getLogger(__name__)
_sessions = itertools.count()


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


def start(backend: str) -> bool:
    """Does the part of `dpl.init` that belongs to this layer. Returns False if that was done."""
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
        return False
    job = join_job()
    if job.size > 1 and job.pid != os.getpid():
        raise DplError(FORKED)
    _engine = Engine(job, choice, next(_sessions))
    at_exit(_shut_down_at_exit)
    try:
        _engine.meet()
        _log.info(
            "rank %d of %d runs on %s, backend %s", job.rank, job.size, device(), stats()["backend"]
        )
    except BaseException:
        shutdown()
        raise
    return True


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
    engine().reset()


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


def _disown_after_fork() -> None:
    if _engine is not None:
        _engine.disown()


os.register_at_fork(after_in_child=_disown_after_fork)
