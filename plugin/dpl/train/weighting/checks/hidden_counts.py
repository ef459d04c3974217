"""Refuses a masked mean whose count is behind a hook for saved tensors: see `_torch.saved`.

The count cannot be read before the pass, when it would be needed. But the gradient that leaves the
mean's node shows whether all elements have counted alike, and then the rows are a right weight.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.train.graphs import kind_of
from dpl.train.group import TrainingGroup
from dpl.train.losses import terms
from dpl.train.losses.loss_terms import Head
from dpl.train.weighting.backward_call import BackwardCall

_HIDDEN = (
    "this loss is a mean that does not count all elements alike, as with ignore_index or a mask. "
    "dpl cannot read its count, since it was computed in an activation checkpoint or under "
    "saved_tensors_hooks, as for offloading. Compute it outside, or give the loader a weight_fn "
    "that returns the count. To weight the ranks by their samples, give DistributedOptimizer "
    'loss_reduction="mean".'
)


def refuse_if_masked(owner: TrainingGroup, head: Head, rows: int, call: BackwardCall) -> None:
    inner = head.scalars_inside_others() if rows > 1 else ()
    for node in (*head.others, *head.scalings, *inner) if rows else ():
        if terms.hides_count(node, rows) and call.reached(owner.steppers):
            size = terms.summed_size(node) if kind_of(node) == "Div" else None
            call.hooks.enter_context(node.register_hook(partial(_check, owner, size)))


@no_compile
def _check(owner: TrainingGroup, size: int | None, left: Sequence[Any], got: Sequence[Any]) -> None:
    """`size` is that of the sum which the node divides, or None for `nll_loss`."""
    if (gradient := left[0]) is None:
        return
    is_masked = _labels_differ(gradient) if size is None else _is_no_factor(gradient, got[0], size)
    owner.objections.refuse_if((is_masked & (got[0] != 0)).any(), _HIDDEN)


def _labels_differ(gradient: Tensor) -> Tensor:
    """Each label has a gradient at its own class alone, in proportion to its weight."""
    low, high = gradient.detach().sum(min(1, gradient.dim() - 1)).aminmax()
    return (low < high) | (high == 0)


def _is_no_factor(quotient: Tensor, gradient: Tensor, size: int) -> Tensor:
    """As in `terms.leaves_out`, a count of everything may have several elements for each."""
    elements = size * quotient.detach().double() / gradient.detach()
    rounding = 4 * torch.finfo(quotient.dtype).eps * elements.abs()
    return elements.isinf() | ((elements - elements.round()).abs() > rounding)
