"""Starts the engine and makes a process group, when torch asks for one of the backend "dpl"."""

import os
from typing import Any

import torch.distributed as dist

from dpl import start
from dpl.comm import world
from dpl.comm.job import join_job
from dpl.comm.peers.joining import GivenStore
from dpl.compat.torch_distributed.frameworks import announce_job
from dpl.compat.torch_distributed.group import ProcessGroup
from dpl.errors import DplError


def create(settings: Any, options: Any) -> ProcessGroup:
    """Makes a process group. torch calls this on each member, for the default group too."""
    whole = dist.get_world_size() if dist.is_initialized() else settings.group_size
    ranks = tuple(settings.global_ranks_in_group or range(settings.group_size))
    rank = ranks[settings.group_rank]
    if len(ranks) == whole and not _has_joined():
        join_job(GivenStore(settings.store, rank, whole))
    start.init()
    job = world.engine().job
    if (rank, whole) != (job.rank, job.size):
        raise DplError(
            f"torch.distributed takes this process for rank {rank} of {whole}, but dpl has "
            f"started as rank {job.rank} of {job.size}. Start as many processes as torch is told "
            f"of, as with `dpl-run -np {whole} script.py`. If the script starts its own, call "
            "dpl.init() only after init_process_group."
        )
    if whole > 1 and not dist.is_initialized():  # the default group
        announce_job(job)
    scheduler = world.engine().among(tuple(sorted(ranks)))
    return ProcessGroup(scheduler, settings.group_id, settings.store, ranks)


def _has_joined() -> bool:
    return world.is_initialized() and world.engine().job.pid == os.getpid()
