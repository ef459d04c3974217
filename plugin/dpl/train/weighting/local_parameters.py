"""Leaves a `dpl.local` parameter the gradient of its rank's own loss.

The factors on a loss's terms are there for the reduction, which such a parameter has no part in.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.train import graphs
from dpl.train.gradients.pending_scale import Scalar, is_same
from dpl.train.group import TrainingGroup
from dpl.train.replicas import local
from dpl.train.weighting import counts
from dpl.train.weighting.backward_call import BackwardCall

_DIFFERENT_FACTORS = (
    "a local parameter is behind terms of this loss that dpl weights differently, such as a masked "
    "mean and another mean, or a sum and a penalty. So it cannot get the gradient of this rank's "
    "own loss. For means, give the loader a weight_fn, or give DistributedOptimizer "
    'loss_reduction="mean". For a penalty, use weight_decay, or a backward call on the local '
    "parameters alone."
)


def may_exist(owner: TrainingGroup) -> bool:
    """Says whether the script may have local parameters, which cost a walk of the whole graph.

    The optimizers are asked too, since a copy of a local module is local without being marked.
    """
    return local.has_marked_a_parameter() or any(each.replica.local for each in owner.steppers)


def undo_factors(
    owner: TrainingGroup, call: BackwardCall, of_terms: Mapping[Any, Scalar], of_rest: float = 1.0
) -> None:
    """`of_terms` has the factors on some terms, by node. `of_rest` is the factor on all others."""
    found: dict[int, tuple[Tensor, Scalar]] = {}
    for parameter, factor in _reached(owner, call, of_terms, of_rest):
        _, first = found.setdefault(id(parameter), (parameter, factor))
        if not is_same(factor, first):
            differ = (factor - first) ** 2 > (1e-6 * first) ** 2
            owner.objections.refuse_if(differ, _DIFFERENT_FACTORS)
    for parameter, factor in found.values():
        if not is_same(factor, 1):
            divide = partial(_divide, counts.unless_zero(factor, 1))
            call.hooks.callback(_torch.hook_gradient(parameter, divide))


def _reached(
    owner: TrainingGroup, call: BackwardCall, of_terms: Mapping[Any, Scalar], of_rest: float
) -> Iterator[tuple[Tensor, Scalar]]:
    """Yields each local parameter with each factor that its gradient comes with."""
    paths: list[tuple[Any, Scalar]] = [(node, of_rest) for node in graphs.nodes_of(call.roots)]
    seen, shown, hiding = set(), set(), []
    for node, above in paths:
        factor = of_terms.get(node, above)
        if (node, id(factor)) in seen:
            continue
        seen.add((node, id(factor)))
        paths += [(each, factor) for each, _ in node.next_functions if each is not None]
        if type(node) is _torch.ReentrantNode:
            hiding.append(factor)
        elif local.is_local(leaf := getattr(node, "variable", None)) and leaf is not None:
            shown.add(id(leaf))
            yield leaf, factor
    # A local parameter that the graph does not show may lie inside a reentrant checkpoint.
    others = (p for each in owner.steppers for p in each.replica.local if id(p) not in shown)
    yield from product((p for p in others if p.requires_grad), hiding)


@no_compile
def _divide(factor: Scalar, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else (gradient / factor).to(gradient)
