"""A batch norm layer that is synchronized whatever optimizer trains it."""

from typing import Any, TypeVar, cast

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.comm.world import Group
from dpl.train.batch_norm import places
from dpl.train.batch_norm.interception import synchronized

M = TypeVar("M", bound=nn.Module)


class SyncBatchNorm(_torch.BatchNorm):
    """A batch norm layer whose training statistics cover the whole batch, on all ranks.

    Collective in training mode, in both the forward and the backward pass. Under
    `dpl.DistributedOptimizer` torch's own layers do the same. This one does so without it, and
    under `batch_norm="local"` too.

    Args:
        num_features: The number of channels.
        *arguments: Further arguments of `torch.nn.BatchNorm2d`, from `eps` on.
        group: The ranks to synchronize. By default those of the layer's optimizer, or else all.
        **options: Keywords of `torch.nn.BatchNorm2d`, such as `momentum`.

    Example:
        model = nn.Sequential(nn.Conv2d(3, 16, 3), dpl.SyncBatchNorm(16), nn.ReLU())
    """

    def __init__(
        self, num_features: int, *arguments: Any, group: Group | None = None, **options: Any
    ) -> None:
        super().__init__(num_features, *arguments, **options)
        self.group = group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            shape = tuple(input.shape)
            raise ValueError(
                f"expected an input of shape (N, {self.num_features}, ...), not {shape}"
            )

    def forward(self, input: Tensor) -> Tensor:
        """Normalizes each channel of this rank's share of the batch.

        Collective in training mode. In evaluation mode it never communicates.

        Args:
            input: A tensor of shape `(N, num_features, ...)`.

        Returns:
            A tensor of the same shape.

        Example:
            output = dpl.SyncBatchNorm(1)(torch.tensor([[10.0 * dpl.rank()]]))
            assert round(output.item()) == (-1 if dpl.rank() == 0 else 1)
        """
        if not self.training:
            return super().forward(input)
        return self._train(input)

    @no_compile
    def _train(self, input: Tensor) -> Tensor:
        with synchronized(places.of_dpls_layer(self, self.group)):
            return super().forward(input)


def convert_sync_batchnorm(model: M, *, group: Group | None = None) -> M:
    """Turns every batch norm layer of a model into a `dpl.SyncBatchNorm`, in place.

    Not collective. Parameters, hooks and state dict keys are kept. It refuses a subclass with a
    `forward` of its own, a parametrized layer, and a lazy layer that has no size yet.

    Args:
        model: The module to convert.
        group: The ranks to synchronize. By default those of the layer's optimizer, or else all.

    Returns:
        `model` itself.

    Example:
        model = dpl.convert_sync_batchnorm(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
        assert isinstance(model[1], dpl.SyncBatchNorm)
    """
    layers = {
        name: each for name, each in model.named_modules() if isinstance(each, _torch.BatchNorm)
    }
    known = (_torch.BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    for name, layer in layers.items():
        what = f"cannot convert {name or 'the model'}, a {type(layer).__name__}"
        if isinstance(layer, LazyModuleMixin):
            raise ValueError(f"{what}, before a forward pass has given it its size")
        if type(layer).forward not in known or is_parametrized(layer):
            raise ValueError(f"{what}, whose own code would be lost; base it on dpl.SyncBatchNorm")
    for layer in layers.values():
        if not isinstance(layer, SyncBatchNorm):
            layer.__class__ = SyncBatchNorm  # keeps its parameters, hooks and every reference to it
        cast(SyncBatchNorm, layer).group = group
    return model
