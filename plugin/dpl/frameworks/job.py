"""Starts dpl for a framework, and makes it the backend of the framework's own collectives."""

import os

import torch.distributed as dist

import dpl
from dpl.comm.peers.gloo_groups import c10d
from dpl.compat.torch_distributed.rendezvous import refuse_lone_child
from dpl_launcher.runtime.mpi.rank_variables import read_launch


def is_launched() -> bool:
    """Says whether something has started this process as a rank."""
    has_joined = dist.is_initialized() or (dpl.is_initialized() and dpl.size() > 1)
    launch = read_launch(os.environ)  # an interactive shell under srun is a step of one task
    return has_joined or "RANK" in os.environ or (launch is not None and launch.size != 1)


def join() -> None:
    """Collective. A default process group of another backend is replaced."""
    if not is_launched():
        refuse_lone_child()
    elif not dist.is_initialized():
        if "RANK" in os.environ:
            dpl.init()  # which knows a rank from a child that has only inherited the variable
        if not dpl.is_initialized() or dpl.size() > 1:
            dist.init_process_group("dpl")
    elif dist.get_backend() != "dpl":
        # TrainingArguments makes one for NCCL or Gloo, before a Trainer has any say.
        assert dist.group.WORLD is not None
        store = c10d.PrefixStore("dpl", dist.group.WORLD.get_group_store())
        rank, size = dist.get_rank(), dist.get_world_size()
        dist.destroy_process_group()
        dist.init_process_group("dpl", store=store, rank=rank, world_size=size)
    dpl.init()
