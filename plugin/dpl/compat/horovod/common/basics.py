"""Starts and ends Horovod, and tells a rank about its place in the job and about the build."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dpl import start
from dpl.comm import world
from dpl.comm.gpu import nccl_library
from dpl.compat.horovod.adapters import session, timeline
from dpl.compat.horovod.adapters.errors import horovod_errors
from dpl.compat.horovod.common import process_sets as sets
from dpl.compat.horovod.common.process_sets import ProcessSet
from dpl_launcher.runtime import env_vars

__all__ = [
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

_last_arguments: tuple[Any, Any] = (None, None)


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Starts Horovod. Every rank of the job calls this, and a second call changes nothing."""
    global _last_arguments
    if is_initialized():
        return
    dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    static: list[Any] = [] if dynamic else list(process_sets or ())
    if not all(isinstance(each, ProcessSet) for each in static):
        raise ValueError(f'process_sets must be "dynamic" or ProcessSets, not {process_sets!r}')
    with horovod_errors(), _stall_settings():
        start.init()
    _last_arguments = comm, process_sets
    try:
        dynamic |= env_vars.is_on(os.environ, "HOROVOD_DYNAMIC_PROCESS_SETS")
        current = session.begin(_members(comm), dynamic)
        sets.global_process_set.ranks = list(range(current.scheduler.size))
        sets.global_process_set.mpi_comm = comm if session.is_communicator(comm) else None
        sets.register(current, static)
        mark_cycles = env_vars.is_on(os.environ, "HOROVOD_TIMELINE_MARK_CYCLES")
        timeline.follow_environment(current, mark_cycles)
    except BaseException:
        shutdown()
        raise


def _members(comm: Any) -> list[int] | None:
    if session.is_communicator(comm):
        members = session.members_of(comm) if world.size() > 1 else [0]
    elif comm is None or (isinstance(comm, Sequence) and not comm):
        return None
    else:
        ranks = ProcessSet(comm).ranks
        if len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= world.size():
            raise ValueError(f"comm needs distinct ranks from 0 to {world.size() - 1}, not {comm}")
        members = list(map(int, comm))
    if world.rank() in members:
        return members
    warnings.warn(f"rank {world.rank()} is not in comm, so it is a world of one", stacklevel=3)
    return [world.rank()]


@contextlib.contextmanager
def _stall_settings() -> Iterator[None]:
    """Sets dpl's stall variables from Horovod's, where those are set, for the block."""
    names = env_vars.STALL_WARNING, env_vars.STALL_TIMEOUT
    limits = zip(names, env_vars.horovod_stall_limits(os.environ), strict=True)
    wanted = {name: seconds for name, seconds in limits if seconds is not None}
    earlier = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update({name: str(seconds) for name, seconds in wanted.items()})
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(earlier)


def shutdown() -> None:
    """Leaves the job without waiting for other ranks. `init` may follow."""
    timeline.stop()
    with horovod_errors():
        world.shutdown()


def init_again() -> None:
    shutdown()
    init(*_last_arguments)


def is_initialized() -> bool:
    return session.active() is not None


def rank() -> int:
    return session.for_query().scheduler.rank


def size() -> int:
    return session.for_query().scheduler.size


def local_rank() -> int:
    return session.for_query().local_ranks[rank()]


def local_size() -> int:
    current = session.for_query()
    return current.host_sizes[current.hosts[rank()]]


def cross_rank() -> int:
    """Returns this process's number among those that have its local rank."""
    return session.for_query().local_ranks[: rank()].count(local_rank())


def cross_size() -> int:
    return session.for_query().local_ranks.count(local_rank())


def is_homogeneous() -> bool:
    """Does every host have the same number of ranks?"""
    return len(set(session.for_query().host_sizes.values())) == 1


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    timeline.start(session.for_query(), file_path, mark_cycles)


def stop_timeline() -> None:
    session.for_query()
    timeline.stop()


def mpi_built() -> bool:
    return True


def mpi_enabled() -> bool:
    return True


def mpi_threads_supported() -> bool:
    """Returns True, since dpl starts MPI with MPI_THREAD_MULTIPLE or not at all."""
    session.for_query()
    return True


def gloo_built() -> bool:
    return False


gloo_enabled = ddl_built = ccl_built = rocm_built = gloo_built


def cuda_built() -> bool:
    return torch.version.cuda is not None


def nccl_built() -> int:
    """Returns NCCL's version code, or 0 without it."""
    try:
        return int(nccl_library.load().get_version()) if cuda_built() else 0
    except nccl_library.NcclUnavailable:
        return 0
