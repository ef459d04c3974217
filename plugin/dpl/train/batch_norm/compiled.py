"""Synchronizes a plain layer under torch.compile, with no break in the graph.

The compiler gets the layer's arithmetic, and one operator that adds up over the ranks. That decides
at each call whether the layer is synchronized, so a graph is never out of date on that.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.train.batch_norm import exchange, moments, places
from dpl.train.batch_norm.function import NormArguments

Constants = tuple[int, str, int, int]  # the layer's address, the global rank and the world's size


@_torch.constant_for_compiler
def constants_of(layer_id: int) -> Constants | None:
    # This is asked here, since in code that torch 2.10 compiles is_exporting() is always true.
    if torch.compiler.is_exporting() or not world.is_initialized() or world.size() == 1:
        return None
    return *places.address_by_id(layer_id), world.rank(), world.size()


def batch_norm(constants: Constants, given: NormArguments) -> Tensor:
    recency, name, rank, ranks = constants

    def table_of_all(mean: Tensor, variance: Tensor, count: int) -> Tensor:
        table = moments.own_table(mean, variance, count, rank, ranks)
        return cast(Tensor, torch.ops.dpl.batch_norm_sum(table, recency, name, False))

    output, pooled = moments.normalize(
        given.input, given.weight, given.bias, given.eps, table_of_all
    )
    if given.running_mean is not None and given.running_var is not None:
        with torch.no_grad():
            moments.track(pooled, given.running_mean, given.running_var, given.momentum)
    return output


def _sum(terms: Tensor, recency: int, name: str, is_gradient: bool) -> Tensor:
    own = terms.clone(memory_format=torch.contiguous_format)
    if (place := places.of_plain_layer((recency, name))) is None:
        return own
    return place.gradient_from_all(own) if is_gradient else place.add_up(own, exchange.VARIANCES)


@functools.cache
def register() -> None:
    def keep_address(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.address = inputs[1:3]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return operator(gradient, *ctx.address, True), None, None, None

    operator = torch.library.custom_op(
        "dpl::batch_norm_sum", _sum, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )
    operator.register_fake(lambda terms, *_: terms.new_empty(terms.shape))
    operator.register_autograd(backward, setup_context=keep_address)
