"""Training that goes on from its last commit when ranks fail."""

from dpl.compat.horovod.common.elastic import run
from dpl.compat.horovod.torch.elastic.sampler import ElasticSampler
from dpl.compat.horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]
