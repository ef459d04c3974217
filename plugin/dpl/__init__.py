"""Data-parallel training for PyTorch: N processes train as one."""

import typing as _typing

from dpl.comm.collectives import (
    allgather_object,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    broadcast_object,
    recv,
    reduce_scatter,
    send,
)
from dpl.comm.first import first
from dpl.comm.world import (
    Group,
    device,
    is_initialized,
    local_rank,
    local_size,
    new_group,
    rank,
    reset,
    shutdown,
    size,
    stats,
)
from dpl.errors import DplError, DplWarning, MismatchError, PeerError, StallError
from dpl.launch.run import run
from dpl.start import init
from dpl.train.batch_norm import SyncBatchNorm, convert_sync_batchnorm
from dpl.train.checkpoint.api import load, save, state_dict
from dpl.train.checkpoint.checkpointer import Checkpointer
from dpl.train.clip_grad_norm import clip_grad_norm_
from dpl.train.draws.shared import shared_rng
from dpl.train.joining.join import join
from dpl.train.lamb import Lamb
from dpl.train.loader.data_loader import DataLoader
from dpl.train.microbatches.loader import MicrobatchLoader
from dpl.train.optimizer import DistributedOptimizer, WrappedOptimizer
from dpl.train.pipeline.module import Pipeline
from dpl.train.replicas.local import local
from dpl.train.results.gather import allgather
from dpl.train.results.mean import Mean
from dpl.train.stopping import should_stop
from dpl.train.weighting.weights import average, set_weight

__version__: str

if not _typing.TYPE_CHECKING:  # or a checker would accept any misspelt name

    def __getattr__(name):
        """Looks the version up only when it is asked for, since that reads files."""
        if name != "__version__":
            raise AttributeError(f"module 'dpl' has no attribute {name!r}")
        from importlib.metadata import version

        return version("dpl")


__all__ = [
    "Checkpointer",
    "DataLoader",
    "DistributedOptimizer",
    "DplError",
    "DplWarning",
    "Group",
    "Lamb",
    "Mean",
    "MicrobatchLoader",
    "MismatchError",
    "PeerError",
    "Pipeline",
    "StallError",
    "SyncBatchNorm",
    "WrappedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "average",
    "barrier",
    "broadcast",
    "broadcast_object",
    "clip_grad_norm_",
    "convert_sync_batchnorm",
    "device",
    "first",
    "init",
    "is_initialized",
    "join",
    "load",
    "local",
    "local_rank",
    "local_size",
    "new_group",
    "rank",
    "recv",
    "reduce_scatter",
    "reset",
    "run",
    "save",
    "send",
    "set_weight",
    "shared_rng",
    "should_stop",
    "shutdown",
    "size",
    "state_dict",
    "stats",
]
