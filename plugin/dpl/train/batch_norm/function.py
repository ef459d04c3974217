"""Computes `F.batch_norm` in training mode over the samples of all ranks.

There is one sum over the ranks in forward and one in backward, and only the input is kept between
them. CUDA has fused kernels for each stage, which save the host most of its time.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train.batch_norm import exchange, moments
from dpl.train.batch_norm.exchange import LayerPlace
from dpl.train.batch_norm.moments import Moments

_NOT_THE_INPUT = (False, True, True)


class NormArguments(NamedTuple):
    """Those of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def batch_norm(place: LayerPlace, given: NormArguments) -> Tensor:
    """Collective, in forward and in backward."""
    wide = torch.promote_types(given.input.dtype, torch.float32)
    weight, bias = (
        each if each is None or each.dtype == wide else each.to(wide)
        for each in (given.weight, given.bias)
    )
    given = given._replace(weight=weight, bias=bias)
    return cast(Tensor, _Normalize.apply(given.input, weight, bias, given, place))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        given: NormArguments,
        place: LayerPlace,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, bias)
        ctx.eps, ctx.place, ctx.counted = given.eps, place, place.counts
        ctx.counts = None  # each rank's, where CUDA's kernels are in use
        if input.is_cuda:
            return _forward_on_gpu(ctx, given._replace(input=_dense(input)))
        scheduler = place.owner.scheduler
        own = *moments.mean_and_variance(input), moments.count_of(input)
        table = moments.own_table(*own, scheduler.rank, scheduler.size)
        pooled = moments.pool(*moments.columns(place.add_up(table, exchange.VARIANCES)))
        if input.is_cpu and pooled.number.item() == 1:
            raise ValueError("Expected more than 1 value per channel in the whole batch")
        return _finish_forward(ctx, given, pooled)

    @staticmethod
    @no_compile
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.counted != ctx.place.counts:
            raise DplError(
                "this rank's weight changed to or from 0 after batch norm's forward pass, which "
                "leaves out the ranks at weight 0; call dpl.set_weight() before the forward pass"
            )
        if torch.is_grad_enabled():
            found = _differentiable_backward(ctx, gradient)
        else:
            found = (_backward if ctx.counts is None else _backward_on_gpu)(ctx, gradient)
        needed = ctx.needs_input_grad
        return *(each if needed[index] else None for index, each in enumerate(found)), None, None


def _finish_forward(ctx: Any, given: NormArguments, pooled: Moments) -> Tensor:
    if given.running_mean is not None and given.running_var is not None:
        # Through .data, as in torch: a pass in evaluation mode may have saved these tensors.
        moments.track(pooled, given.running_mean.data, given.running_var.data, given.momentum)
    ctx.pooled = pooled
    return _affine(given.input, given.weight, given.bias, pooled, given.eps)


def _affine(
    input: Tensor, scale: Tensor | None, shift: Tensor | None, pooled: Moments, eps: float
) -> Tensor:
    if not input.numel():
        return input.clone()
    return torch.native_batch_norm(input, scale, shift, *pooled[1:], False, 0.0, eps)[0]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight, _), (number, mean, variance) = ctx.saved_tensors, ctx.pooled
    weight = torch.ones_like(mean) if weight is None else weight
    inverse, of_input = (variance + ctx.eps).rsqrt(), None
    if input.numel():
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward.default(
            gradient, input, weight, None, None, mean, inverse, True, ctx.eps, _NOT_THE_INPUT
        )
    else:
        of_weight, of_bias = torch.zeros_like(mean), torch.zeros_like(mean)
    if ctx.needs_input_grad[0]:
        slope = weight * inverse
        sums = ctx.place.gradient_from_all(torch.stack((of_weight, of_bias)))
        through_variance, through_mean = sums.mul_(slope / -number.clamp(min=1)).unbind()
        of_input = _affine(input, through_variance, through_mean, ctx.pooled, ctx.eps)
        of_input.addcmul_(gradient, moments.along_channels(slope, input))
    return of_input, of_weight, of_bias


def _differentiable_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Repeats the layer in operations that autograd can follow, for `create_graph=True`."""

    def table_of_all(mean: Tensor, variance: Tensor, count: int) -> Any:
        scheduler = ctx.place.owner.scheduler
        table = moments.own_table(mean, variance, count, scheduler.rank, scheduler.size)
        return exchange.DifferentiableSum.apply(table, ctx.place, exchange.REPEATED)

    input, weight, bias = arguments = ctx.saved_tensors
    output, _ = moments.normalize(input, weight, bias, ctx.eps, table_of_all)
    wanted = [each for each, needed in zip(arguments, ctx.needs_input_grad, strict=False) if needed]
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=True))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad[:3])


# CUDA's kernels. Their pooling cannot take a rank without samples, nor count in half precision.
# All ranks then finish in the general way.


def _forward_on_gpu(ctx: Any, given: NormArguments) -> Tensor:
    place, input, running_mean, eps = ctx.place, given.input, given.running_mean, given.eps
    scheduler, count = place.owner.scheduler, moments.count_of(input) * ctx.counted
    if count:
        mean, inverse = torch.batch_norm_stats(input, eps)
    else:
        wide = torch.promote_types(input.dtype, torch.float32)
        mean = inverse = input.new_zeros(input.shape[1], dtype=wide)
    table = moments.own_table(mean, inverse, count, scheduler.rank, scheduler.size)
    is_full = exchange.add_up_on_gpu(place, table, count > 0)
    if not is_full or running_mean is None or running_mean.dtype != table.dtype:
        return _finish_forward(ctx, given, exchange.pool_inverse_deviations(table, eps))
    means, inverses, counts = moments.columns(table)
    ctx.counts = counts.view(-1)
    ctx.mean, ctx.inverse = torch.batch_norm_gather_stats_with_counts(
        input, means, inverses, running_mean, given.running_var, given.momentum, eps, ctx.counts
    )
    return torch.batch_norm_elemt(input, given.weight, given.bias, ctx.mean, ctx.inverse, eps)


def _backward_on_gpu(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight, _), needed = ctx.saved_tensors, ctx.needs_input_grad
    common, of_input = (_dense(gradient), _dense(input), ctx.mean, ctx.inverse, weight), None
    summed: tuple[Any, ...] = common
    if input.dtype is torch.float16:  # the kernel's products overflow in that dtype
        summed = tuple(each if each is None else each.float() for each in common)
    plain, centered, of_weight, of_bias = torch.batch_norm_backward_reduce(*summed, *needed[:3])
    if needed[0]:
        plain, centered = ctx.place.gradient_from_all(torch.stack((plain, centered))).unbind()
        of_input = torch.batch_norm_backward_elemt(*common, plain, centered, ctx.counts.int())
    return of_input, of_weight, of_bias


def _dense(values: Tensor) -> Tensor:
    """The kernels take the two usual layouts alone."""
    layout = torch.channels_last_3d if values.dim() == 5 else torch.channels_last
    return values if values.is_contiguous(memory_format=layout) else values.contiguous()
