"""Computes batch norm's statistics over the samples of all ranks.

The job's loss is sum(w_r * loss_r) / sum(w_r), and the optimizer weights rank r's gradients
by w_r / sum(w_r) at the end. So a gradient that crosses to other ranks is multiplied by the
sender's weight and divided by the receiver's.
"""

import functools
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from dpl import _torch
from dpl.comm import world
from dpl.comm.no_compile import no_compile
from dpl.comm.warn import warn
from dpl.comm.world import Group, scheduler_of
from dpl.errors import DplError
from dpl.train.group import TrainingGroup, training_group, training_groups
from dpl.train.replicas import local
from dpl.train.sums import sum_over_ranks
from dpl.train.weighting import weights

M = TypeVar("M", bound=nn.Module)


class _Moments(NamedTuple):
    """The count, mean and variance of each channel."""

    number: Tensor
    mean: Tensor
    variance: Tensor


class _Sum(torch.autograd.Function):
    """A sum over the ranks that can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, group: Group | None) -> Tensor:
        ctx.group = group
        own = terms.clone() if weights.current(group).own else torch.zeros_like(terms)
        return sum_over_ranks(own, "batch_norm", group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _from_all_ranks(gradient, ctx.group), None


def _from_all_ranks(gradient: Tensor, group: Group | None) -> Tensor:
    own = weights.current(group).own
    return cast(Tensor, _Sum.apply(gradient * own, group) / (own or 1))


def _pool(input: Tensor, mean: Tensor, variance: Tensor, group: Group | None) -> _Moments:
    """Pools the ranks' moments, one row each. Sums of raw squares would lose the variance."""
    scheduler = scheduler_of(group)
    table = mean.new_zeros(3, scheduler.size, len(mean))
    if input.numel():
        count = torch.full_like(mean, input.numel() // len(mean))
        table[:, scheduler.rank] = torch.stack([count, mean, variance])
    counts, means, variances = _Sum.apply(table, group)
    number = counts.sum(0)
    shares = counts / number.clamp(min=1)
    mean = (shares * means).sum(0)
    return _Moments(number, mean, (shares * (variances + (means - mean) ** 2)).sum(0))


def _affine(input: Tensor, scale: Tensor, shift: Tensor, moments: _Moments, eps: float) -> Tensor:
    if not input.numel():
        return input.clone()
    return torch.native_batch_norm(input, scale, shift, *moments[1:], False, 0.0, eps)[0]


def _along_channels(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


class _Normalize(torch.autograd.Function):
    """Normalizes with torch's fused kernels, and keeps only the input for backward."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        scale: Tensor,
        shift: Tensor,
        moments: _Moments,
        eps: float,
        group: Group | None,
    ) -> Tensor:
        ctx.save_for_backward(input, scale, shift)
        ctx.moments, ctx.eps, ctx.group = moments, eps, group
        ctx.counted = weights.current(group).own > 0
        return _affine(input, scale, shift, moments, eps)

    @staticmethod
    @no_compile
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.counted != (weights.current(ctx.group).own > 0):
            raise DplError(
                "this rank's weight changed to or from 0 after SyncBatchNorm's forward pass, which "
                "leaves out the ranks at weight 0; call dpl.set_weight() before the forward pass"
            )
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, gradient), None, None, None
        input, scale, _ = ctx.saved_tensors
        number, mean, variance = ctx.moments
        inverse = (variance + ctx.eps).rsqrt()
        of_input, of_scale, of_shift = None, torch.zeros_like(scale), torch.zeros_like(scale)
        if input.numel():
            _, of_scale, of_shift = torch.ops.aten.native_batch_norm_backward(
                gradient, input, scale, None, None, mean, inverse, True, ctx.eps, _NOT_THE_INPUT
            )
        if ctx.needs_input_grad[0]:
            slope = scale * inverse
            sums = _from_all_ranks(torch.stack([of_scale, of_shift]), ctx.group)
            through_variance, through_mean = sums * (-slope / number.clamp(min=1))
            of_input = _affine(input, through_variance, through_mean, ctx.moments, ctx.eps)
            of_input.addcmul_(gradient, _along_channels(slope, input))
        return of_input, of_scale, of_shift, None, None, None


_NOT_THE_INPUT = (False, True, True)


def _differentiable_gradients(ctx: Any, gradient: Tensor) -> list[Tensor | None]:
    """Repeats the layer in operations that autograd can follow, for `create_graph=True`."""
    input, scale, shift = arguments = ctx.saved_tensors
    values, others = input.to(scale.dtype), [0, *range(2, input.dim())]
    variance, mean = torch.var_mean(values, others, correction=0)
    _, mean, variance = _pool(input, mean, variance, ctx.group)
    slope = _along_channels(scale * (variance + ctx.eps).rsqrt(), input)
    output = (values - _along_channels(mean, input)) * slope + _along_channels(shift, input)
    wanted = [argument for argument in arguments if argument.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, gradient.to(scale.dtype), create_graph=True))
    return [next(found) if argument.requires_grad else None for argument in arguments]


def _check_channels(layer: _torch.BatchNorm, input: Tensor) -> None:
    if input.dim() < 2 or input.shape[1] != layer.num_features:
        raise ValueError(
            f"expected an input of shape (N, {layer.num_features}, ...), not {tuple(input.shape)}"
        )


def _refuse_microbatches() -> None:
    weights.refuse_in_inner_loop(
        "SyncBatchNorm in training mode",
        "Its statistics need the whole batch in one pass: use dpl.DataLoader, or a layer that "
        "normalizes each sample, such as GroupNorm.",
    )


def _normalize(layer: _torch.BatchNorm, input: Tensor, group: Group | None) -> Tensor:
    _check_channels(layer, input)
    wide = torch.promote_types(input.dtype, torch.float32)
    zeros = input.new_zeros(layer.num_features, dtype=wide)
    with torch.no_grad():
        own = zeros, zeros
        if input.numel():  # the running statistics given here only choose the result's dtype
            own = torch.batch_norm_update_stats(input, zeros.clone(), zeros.clone(), 0.0)
        moments = _pool(input, *own, group)
        if input.is_cpu and moments.number[0] == 1:
            raise ValueError("Expected more than 1 value per channel in the whole batch")
        if layer.track_running_stats:
            _track(layer, moments)
    scale = zeros + 1 if layer.weight is None else layer.weight.to(wide)
    shift = zeros if layer.bias is None else layer.bias.to(wide)
    return cast(Tensor, _Normalize.apply(input, scale, shift, moments, layer.eps, group))


def _track(layer: _torch.BatchNorm, moments: _Moments) -> None:
    if layer.num_batches_tracked is None or layer.running_mean is None:
        return
    assert layer.running_var is not None
    number, mean, variance = moments
    layer.num_batches_tracked.add_(1)
    rate = (number > 0).to(mean.dtype)
    rate = rate / layer.num_batches_tracked if layer.momentum is None else rate * layer.momentum
    unbiased = variance * number / (number - 1).clamp(min=1)
    for running, new in (layer.running_mean, mean), (layer.running_var, unbiased):
        # Through .data, as in torch: a pass in evaluation mode may have saved these tensors.
        running.data.copy_(running.to(new.dtype).lerp(new, rate))


class SyncBatchNorm(_torch.BatchNorm):
    """A batch norm layer whose training statistics cover the whole batch, on all ranks.

    Collective in training mode, in both the forward and the backward pass. The ranks' shares may
    differ in size, and a rank at weight 0 is left out.

    Args:
        num_features: The number of channels.
        *arguments: Further arguments of `torch.nn.BatchNorm2d`, from `eps` on.
        group: The optimizer's group. By default, all ranks.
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
        _check_channels(self, input)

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
        _refuse_microbatches()
        if scheduler_of(self.group).size == 1:
            return super().forward(input)
        return _normalize(self, input, self.group)


def convert_sync_batchnorm(model: M, *, group: Group | None = None) -> M:
    """Turns every batch norm layer of a model into a `dpl.SyncBatchNorm`, in place.

    Not collective. Parameters, hooks and state dict keys are kept. It refuses a subclass with a
    `forward` of its own, a parametrized layer, and a lazy layer that has no size yet.

    Args:
        model: The module to convert.
        group: The optimizer's group. By default, all ranks.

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


# torch's own layers. Without a process group, its SyncBatchNorm is plain batch norm. torch has no
# hook that could replace a layer's result, and a change to the model would travel with its copies
# and pickles. So the first wrapped optimizer wraps the class's `forward`.


def wrap_torchs_layers(model: nn.Module) -> None:
    """From now on torch's SyncBatchNorm is synchronized, for as long as a wrapped model lives.

    That includes layers outside the model, such as those of a teacher that is a copy of it.
    """
    _wrap_sync_batch_norm()
    if any(type(module).forward is _torch.BatchNorm.forward for module in model.modules()):
        _wrap_plain_batch_norm()


def warn_of_torchs_layer(optimizer: object, remedy: str) -> None:
    """For another interface's optimizer: while it lives, the layer warns once if it is plain."""
    _wrap_sync_batch_norm()
    training_group(None).models.batch_norm_remedies[optimizer] = remedy


@functools.cache
def _wrap_sync_batch_norm() -> None:
    plain_forward = nn.SyncBatchNorm.forward

    @functools.wraps(plain_forward)
    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if self.training and self.process_group is None:
            output = _synchronized(self, input)
            if output is not None:
                return output
        return plain_forward(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]


@no_compile
def _synchronized(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor | None:
    """Returns the layer's output, or None to leave the layer to torch."""
    if not world.is_initialized() or local.is_local(layer) or local.is_local(layer.weight):
        return None
    torchs_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    owner = _owner_of(layer, or_latest=torchs_size == 1)
    # torch's layer knows no weights, so dpl's is better even where both have the same ranks.
    if owner is not None and torchs_size in (1, owner.scheduler.size):
        _refuse_microbatches()
        return _normalize(layer, input, owner.group)
    remedies = training_group(None).models.batch_norm_remedies
    if torchs_size == 1 and (remedy := next(iter(remedies.values()), None)):
        remedies.clear()
        warn(
            "torch.nn.SyncBatchNorm is plain batch norm without a torch.distributed process group, "
            f"and sees only this rank's samples. {remedy}",
            speaks=world.rank() == 0,
        )
    return None


def _owner_of(layer: nn.Module, or_latest: bool) -> TrainingGroup | None:
    """Finds the group that trains the layer, or else the one that has wrapped a model last."""
    groups = [group for group in training_groups() if group.models]
    holders = [group for group in groups if group.models.holds(layer)]
    candidates = holders or (groups if or_latest else [])
    return max(candidates, key=lambda group: group.models.recency, default=None)


@functools.cache
def _wrap_plain_batch_norm() -> None:
    plain_forward: Any = _torch.BatchNorm.forward
    explain = _refuse_share_of_one

    def forward(self: nn.Module, input: Tensor) -> Any:
        try:
            return plain_forward(self, input)
        except ValueError as error:
            explain(self, input, error)
            raise

    # TorchScript compiles torch's own source, and looks its names up in this function's globals.
    wrapper = FunctionType(forward.__code__, plain_forward.__globals__, closure=forward.__closure__)
    _torch.BatchNorm.forward = functools.wraps(plain_forward)(wrapper)  # type: ignore[method-assign]


@no_compile
def _refuse_share_of_one(layer: nn.Module, input: Tensor, error: ValueError) -> None:
    """Adds to torch's error for a single value in each channel, where the whole batch has more."""
    if not (world.is_initialized() and layer.training and input.numel() == layer.num_features):
        return
    if (owner := _owner_of(layer, or_latest=True)) and weights.current(owner.group).total != 1:
        raise ValueError(
            f"{error}. Plain batch norm sees only this rank's share of the batch, which is one "
            "sample here. After dpl.convert_sync_batchnorm(model) it sees the whole batch."
        ) from None
