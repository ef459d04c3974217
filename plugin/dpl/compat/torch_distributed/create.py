"""Starts the engine and makes a process group, when torch asks for one of the backend "dpl"."""

from typing import Any

import torch.distributed as dist

from dpl.comm import world
from dpl.compat.torch_distributed.group import ProcessGroup
from dpl.errors import DplError


def create(settings: Any, options: Any) -> ProcessGroup:
    """Makes a process group. torch calls this on each member, for the default group too."""
    world.init()
    job = world.engine().job
    ranks = tuple(settings.global_ranks_in_group or range(settings.group_size))
    whole = dist.get_world_size() if dist.is_initialized() else settings.group_size
    if (ranks[settings.group_rank], whole) != (job.rank, job.size):
        raise DplError(
            f"torch.distributed takes this process for rank {ranks[settings.group_rank]} of "
            f"{whole}, but it was started as rank {job.rank} of {job.size}. The dpl backend needs "
            f"MPI's processes: use `dpl-run -np {whole} script.py`, not torchrun or "
            "torch.multiprocessing.spawn."
        )
    if list(ranks) != sorted(ranks):
        raise NotImplementedError("the dpl backend has no new_group(sort_ranks=False)")
    return ProcessGroup(world.engine().among(ranks), settings.group_id, settings.store)
