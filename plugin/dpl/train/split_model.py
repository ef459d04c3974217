"""What the optimizer wrapper needs to know of a model whose parts lie on different ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.comm.world import Group


class SplitModel(nn.Module, ABC):
    data_group: Group  # the ranks that hold this same part
    stage_group: Group  # the ranks that together hold one whole model

    @abstractmethod
    def _counted_elsewhere(self) -> Iterable[Tensor]:
        """Parameters of which another rank of `stage_group` adds its copy to the norm."""

    @abstractmethod
    def _adopt(self, optimizer: Optimizer, sharded: bool) -> None:
        """Called last in wrapping, so that the model can add to the optimizer's methods."""
