"""Changes what a Trainer's Accelerator does with the model, the loss and the gathers."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer
from torch.utils import data

import dpl
from dpl.frameworks import loaders
from dpl.replacing import replaced
from dpl.train.losses.loss_terms import read_head

_REMEDY = "Give Trainer the whole dataset, or an ordinary DataLoader of it."
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "ToCopy")  # how autograd's names for such nodes begin


class DplAccelerator(Accelerator):
    items: Tensor | None = None  # what Trainer has counted in the microbatch under way
    _gather: Callable[[Any], Any] | None = None

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Mixed precision and compiling are as ever, but there is no DDP wrapper."""
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        """Placing the state would read all of it, of which a rank may have only its part."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if "dpl_source" in vars(data_loader):
            return data_loader
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        if prepared is not data_loader:
            prepared.dpl_source = data_loader
        return prepared

    def source_of(self, prepared: Any) -> data.DataLoader[Any]:
        """Returns the script's own loader. Preparing it has seeded its sampler."""
        source: data.DataLoader[Any] = getattr(prepared, "dpl_source", prepared)
        loaders.refuse_undividable(source, _REMEDY)
        return source

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.items is not None and _hides_its_count(loss, is_empty=not self.items):
            items = self.items.to(loss.device)
            loss = (loss * items).sum() / items  # which dpl reads as a mean over those
        # Accelerate's own would divide it by 1, which dpl may read as a mean over one sample.
        (loss if self.scaler is None else self.scaler.scale(loss)).backward(**kwargs)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        return dpl.clip_grad_norm_(parameters, max_norm, norm_type)

    def gathering(self, gather: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Inside, this function does the work of `gather` and `gather_for_metrics`."""
        return replaced(self, _gather=gather)

    def gather(self, tensor: Any) -> Any:
        return (self._gather or super().gather)(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._gather:
            return self._gather(input_data)
        return super().gather_for_metrics(input_data, use_gather_object)


def refuse_gather(_: Any) -> Any:
    raise dpl.DplError(
        "accelerator.gather() cannot run inside compute_loss or training_step, since the ranks "
        "have different numbers of microbatches. Keep each rank's values there, and gather them in "
        "log() or in a callback."
    )


def _hides_its_count(loss: Tensor, is_empty: bool) -> bool:
    """Says whether the graph fails to show how many items the loss is a mean over.

    A compiled or fused loss is one opaque node. And a loss over no items was divided by 1.
    """
    if is_empty and any(mean.divides for mean in read_head(loss).means):
        return True
    nodes = [loss.grad_fn]
    for node in nodes:
        if isinstance(node, BackwardCFunction):
            return True
        if node is not None and type(node).__name__.startswith(_ARITHMETIC):
            nodes += [each for each, _ in node.next_functions if each not in nodes]
    return False
