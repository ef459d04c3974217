"""Adds up a layer's tables and gradients over the ranks.

The job's loss is sum(w_r * loss_r) / sum(w_r), and the optimizer weights rank r's gradients
by w_r / sum(w_r) at the end. So a gradient that crosses to other ranks is multiplied by the
sender's weight and divided by the receiver's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.builders import Allreduce
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.errors import MismatchError
from dpl.train import sums
from dpl.train.batch_norm import moments
from dpl.train.batch_norm.moments import Moments
from dpl.train.group import TrainingGroup

KIND: sums.SumKind = "batch_norm"
# What a sum is of. CUDA's kernels have one over the standard deviation in place of the variance.
VARIANCES, INVERSE_DEVIATIONS = "means and variances", "means and inverse deviations"
GRADIENTS, REPEATED = "gradients", "repeated statistics"
_SAME_LAYERS = (
    "All ranks must run the same batch norm layers, in the same order. Where they cannot, give "
    'DistributedOptimizer batch_norm="local".'
)


class LayerPlace(NamedTuple):
    """Says over which ranks a layer is synchronized. They compare its name in each sum."""

    owner: TrainingGroup
    name: str

    @property
    def counts(self) -> bool:
        """A rank at weight 0 adds nothing, since its input is filler and may be NaN."""
        return self.owner.weight.own > 0

    def run(self, kind: type[Allreduce], terms: Tensor, what: str, metadata: Any = None) -> Any:
        scheduler = self.owner.scheduler
        operation = kind(scheduler, KIND, terms, "sum", KIND, entry=f"{what} of {self.name}")
        operation.metadata = metadata
        try:
            return scheduler.run(operation)
        except MismatchError as error:
            error.add_note(_SAME_LAYERS)
            raise

    def add_up(self, terms: Tensor, what: str) -> Tensor:
        """Collective: sums `terms` in place."""
        self.run(Allreduce, terms if self.counts else terms.zero_(), what)
        return terms

    def gradient_from_all(self, gradient: Tensor) -> Tensor:
        """Collective: adds up what all ranks' losses ask of the statistics."""
        weight = self.owner.weight.own
        return self.add_up(gradient * weight, GRADIENTS).div_(weight or 1)


class DifferentiableSum(torch.autograd.Function):
    """A sum over the ranks that can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, place: LayerPlace, what: str) -> Tensor:
        ctx.place = place
        return place.add_up(terms.clone(), what)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.place.owner.weight.own
        summed = DifferentiableSum.apply(gradient * weight, ctx.place, GRADIENTS)
        return summed / (weight or 1), None, None


class _SumOnGpu(Allreduce):
    def run(self, comm: Communicator, all_metadata: AllMetadata) -> bool:
        super().run(comm, all_metadata)
        return all(all_metadata)


def add_up_on_gpu(place: LayerPlace, table: Tensor, has_row: bool) -> bool:
    """Collective: sums in place, and says if every rank has filled its row. It reads no tensor."""
    return bool(place.run(_SumOnGpu, table, INVERSE_DEVIATIONS, has_row))


def pool_inverse_deviations(table: Tensor, eps: float) -> Moments:
    means, inverse, counts = moments.columns(table)
    variances = torch.where(counts > 0, inverse.pow(-2) - eps, 0).clamp_(min=0)
    return moments.pool(means, variances, counts)


def shadow(owner: TrainingGroup, header: Header) -> Operation:
    """Builds the part of a rank that skips the pass. Its running statistics must keep up."""
    what, _, name = dict(header.details).get("entry", "").partition(" of ")
    layer = owner.models.module_named(name) if what in (VARIANCES, INVERSE_DEVIATIONS) else None

    def track(_: Tensor, table: Tensor) -> None:
        if not isinstance(layer, _torch.BatchNorm) or not layer.track_running_stats:
            return
        if layer.running_mean is None or layer.running_var is None:
            return
        batches = 1 if layer.num_batches_tracked is None else layer.num_batches_tracked.add_(1)
        momentum = 1 / float(batches) if layer.momentum is None else layer.momentum
        if what == VARIANCES:
            pooled = moments.pool(*moments.columns(table))
        else:
            pooled = pool_inverse_deviations(table, layer.eps)
        moments.track(pooled, layer.running_mean.data, layer.running_var.data, momentum)

    return sums.add_zeros(owner.scheduler, header, track)
