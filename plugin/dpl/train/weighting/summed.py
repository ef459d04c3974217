"""Makes a loss that is a sum over the samples add up over the ranks, rather than be averaged."""

from itertools import filterfalse
from typing import Any

from torch import Tensor

from dpl.errors import DplError
from dpl.train.group import TrainingGroup
from dpl.train.losses import loss_terms, sources
from dpl.train.losses.loss_terms import Head
from dpl.train.weighting import local_parameters, weights
from dpl.train.weighting.backward_call import BackwardCall, is_parameter

_MIXED = (
    'this loss adds a torch loss with reduction="sum" to other terms, and dpl cannot tell whether '
    "those are sums over the samples too. If all are, give DistributedOptimizer loss_reduction="
    '"sum". Otherwise divide each sum over the samples by their number, and give loss_reduction='
    '"mean" if a sum over something else remains.'
)
_FUNCTION_OF_A_SUM = (
    'this loss is a function of a torch loss with reduction="sum", and dpl cannot tell whether it '
    'is still a sum over the samples. If so, give DistributedOptimizer loss_reduction="sum"; if it '
    'is a mean over them, "mean". Compute anything else, such as a root, on the whole batch, from '
    "loader.gather(..., grad=True)."
)
_SUM_AFTER_A_GATHER = (
    "this summed loss depends on a gather, and dpl cannot tell whether it is over the whole batch "
    'or over a share. If over a share, give DistributedOptimizer loss_reduction="sum". If every '
    'rank computes all of it, give loss_reduction="mean", which averages their results.'
)


def read_head(owner: TrainingGroup, call: BackwardCall, rows: float) -> Head:
    """Leaves out the sums that need no scaling, and refuses those that cannot be scaled."""
    head = loss_terms.read_head(*call.losses, rows=rows)
    if head.sums and not call.reached(owner.steppers):
        return loss_terms.read_head()
    head.sums[:] = filterfalse(sources.is_whole, head.sums)
    if any(map(sources.depends_on_gather, head.sums)):
        owner.objections.refuse(_SUM_AFTER_A_GATHER)
    if head.sums and (head.means or head.others):
        raise DplError(_MIXED)
    if not all(map(sources.is_whole, head.sums_inside_others())) and call.reached(owner.steppers):
        owner.objections.refuse(_FUNCTION_OF_A_SUM)
    return head


def scale(
    owner: TrainingGroup, call: BackwardCall, nodes: list[Any], microbatch: float | None
) -> None:
    """Makes these terms add up over the ranks and microbatches.

    Without `nodes` it does so for the whole loss, but for the terms that every rank has.
    """
    weights.begin_pass(owner.group, accumulating=True)  # which completes the total
    if owner.is_joined:
        raise DplError(
            "a summed loss cannot be used inside dpl.join(), where no rank knows beforehand how "
            "many take part in a pass. Take the mean, or use dpl.DataLoader(split=False)."
        )
    own = owner.weight.own if microbatch is None else microbatch
    if not own:
        return
    factor, inverse_share = owner.weight.total / own, 1 / owner.share
    for node in nodes:
        call.scale(node, factor)
    of_terms, of_rest = dict.fromkeys(nodes, inverse_share), 1.0
    if not nodes:
        _scale_for_parameters(owner, call, factor)
        whole = list(filter(sources.is_whole, loss_terms.read_head(*call.losses).terms))
        for node in whole:
            call.scale(node, 1 / factor)
        of_terms, of_rest = dict.fromkeys(whole, 1.0), inverse_share
    if local_parameters.may_exist(owner):
        local_parameters.undo_factors(owner, call, of_terms, of_rest)


def _scale_for_parameters(owner: TrainingGroup, call: BackwardCall, factor: float) -> None:
    """Multiplies what the call adds to the parameters' gradients, and to no other `.grad`.

    The script may use those others, as for the next stage of a pass, which is scaled in turn.
    """
    steppers = owner.steppers
    call.gradients[:] = [each if each is None else each * factor for each in call.gradients]
    for leaf in call.leaves():
        if isinstance(leaf, Tensor) and not is_parameter(leaf, steppers):
            earlier = leaf.grad if leaf.is_leaf or leaf.retains_grad else None
            call.hooks.callback(_add_unscaled, leaf, earlier, factor)
            leaf.grad = None


def _add_unscaled(leaf: Tensor, earlier: Tensor | None, factor: float) -> None:
    added = leaf.grad if leaf.is_leaf or leaf.retains_grad else None
    if added is None:
        leaf.grad = earlier
    else:
        leaf.grad = added / factor if earlier is None else earlier + added / factor
