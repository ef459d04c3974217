"""`import horovod.torch as hvd`"""

from dpl.compat.horovod.torch import elastic as elastic
from dpl.compat.horovod.torch.compression import Compression as Compression
from dpl.compat.horovod.torch.functions import allgather_object as allgather_object
from dpl.compat.horovod.torch.functions import broadcast_object as broadcast_object
from dpl.compat.horovod.torch.functions import (
    broadcast_optimizer_state as broadcast_optimizer_state,
)
from dpl.compat.horovod.torch.functions import broadcast_parameters as broadcast_parameters
from dpl.compat.horovod.torch.mpi_ops import *  # noqa: F403
from dpl.compat.horovod.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from dpl.compat.horovod.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm
