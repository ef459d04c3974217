"""Decides how much a rank's backward pass counts, as it begins: see `weigh_pass`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train.graphs import Root
from dpl.train.group import TrainingGroup, training_groups
from dpl.train.losses import loss_terms, sources
from dpl.train.losses.loss_terms import Head
from dpl.train.weighting import (
    closures,
    grad_scaler,
    incoming,
    local_parameters,
    refusals,
    term_factors,
    weights,
)
from dpl.train.weighting.backward_call import BackwardCall

if TYPE_CHECKING:
    from dpl.train.microbatches.loop import MicrobatchLoop
    from dpl.train.step import Stepper

_MIXED = (
    'this loss adds a torch loss with reduction="sum" to other terms, and dpl cannot tell whether '
    "those are sums over the samples too. If all are, give DistributedOptimizer loss_reduction="
    '"sum". Otherwise divide each sum over the samples by their number, and give loss_reduction='
    '"mean" if a sum over something else remains.'
)
_SUM_OUTSIDE_LOOP = (
    'this pass is outside the loop over a dpl loader, and its loss has reduction="sum". dpl cannot '
    "tell whether the ranks' sums are to be added up, as for shares of one batch. If so, give "
    'DistributedOptimizer loss_reduction="sum". To average them, call dpl.set_weight(1) before '
    "the pass."
)
_DECLARED_DIFFERENTLY = (
    "this pass reaches optimizers with different values of loss_reduction. If it is to train them "
    "all, give them the same one. If it only runs through a model, as a generator's pass does "
    "through a discriminator, freeze that model meanwhile, or give backward() inputs=."
)
_UNDECLARED_STAGE = (
    "this backward call begins at a tensor that is no scalar, as a later stage of a pass does. "
    'Only some optimizers have loss_reduction="sum", so dpl cannot tell whether its gradient is '
    "that of a sum. Give each optimizer a loss_reduction."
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


@cache
def watch_backward_calls() -> None:
    """No hook of torch's runs before a backward pass begins, or is told where that begins."""
    _torch.wrap_backward(_backward)
    grad_scaler.wrap_methods()


@no_compile
def _backward(
    run: Callable[[Sequence[Tensor | None]], Any],
    roots: Sequence[Root],
    gradients: Sequence[Tensor | None],
    inputs: Sequence[Root],
) -> Any:
    with ExitStack() as hooks:
        if torch.is_inference_mode_enabled():  # in which gradients would get no versions
            hooks.enter_context(torch.inference_mode(False))
        call = BackwardCall(roots, list(gradients), inputs, hooks)
        for owner in training_groups() if world.is_initialized() else ():
            weigh_pass(owner, call)
            if owner.reducer and not call.is_nested:
                hooks.push(owner.reducer.end_call)
        return run(call.gradients)


def weigh_pass(owner: TrainingGroup, call: BackwardCall) -> None:
    """Makes a backward call count as the first of these says. Filler always counts 0.

    1. The script, by set_weight, a weight_fn, auto_weight=False or loss_reduction=.
    2. The counts and reductions that autograd has recorded at the head of the loss.
    3. The rows of this rank's share of the loader's batch.
    """
    loop = owner.tracker.microbatch_loop if owner.tracker else None
    if not call.is_nested:
        loop = loop if loop and loop.begin_call(call) else None
        _weigh_loss(owner, call, loop)
    incoming.scale_incoming(owner, call, loop if loop and loop.weight is not None else None)


def _weigh_loss(owner: TrainingGroup, call: BackwardCall, loop: "MicrobatchLoop | None") -> None:
    """Chooses the batch's weight, and scales the terms of the loss that count otherwise."""
    tracker, steppers = owner.tracker, owner.steppers
    for stepper in steppers:
        stepper.look_for_lost_hooks()
        if stepper.closure_passes is not None:
            closures.note_pass(stepper.closure_passes, call.losses)
    has_sum = "sum" in [stepper.settings.loss_reduction for stepper in steppers]
    if not (tracker or has_sum or owner.fsdp_models):  # the weight is the script's, as it stands
        return
    if tracker:
        tracker.before_backward(call)  # which sets the script's weight, or rows
    # A pipeline has its own weights.
    is_pinned = tracker is not None and tracker.is_pinned and loop is None
    is_whole = owner.scheduler.size == 1 and (loop is None or loop.parts == 1)  # the batch
    declared = {"mean"} if is_pinned or is_whole else _declared_reductions(steppers, call)
    batch = tracker.weighed_by_rows if tracker and "auto" in declared else None
    if batch is not None and "mean" in declared:  # the two agree on a plain mean
        plain = loss_terms.read_head(*call.losses)
        rows_of_mean = (loop.weight if loop else batch.rows_in(plain)) or 0
        refusals.require_mean_over_rows(owner, plain, rows_of_mean, _DECLARED_DIFFERENTLY)
        batch = None
    head = None if batch is None else _head_of(owner, call, (loop and loop.weight) or batch.rows)
    sums = [] if head is None else head.sums
    is_declared_sum = "sum" in declared
    if sums and batch is not None and not batch.is_known:
        owner.objections.refuse(_SUM_OUTSIDE_LOOP)
    if not (is_whole or is_pinned) and _is_undeclared_stage(steppers, call):
        owner.objections.refuse(_UNDECLARED_STAGE)

    if loop:
        loop.weigh_call(call, head, is_sum=is_declared_sum or bool(sums))
    for model in owner.fsdp_models:
        model.before_backward()
    if batch is not None and head is not None:
        rows = int((loop.weight if loop else batch.rows_in(head)) or 0)
        refusals.check_loss(owner, batch, head, rows, call)
        is_of_share = loop is None or loop.is_one_pass
        if is_of_share and term_factors.weigh_by_counts(owner, batch, head, call):
            return
    if is_declared_sum or sums:
        _scale_sum(owner, call, sums, loop.weight if loop else None)


def _scale_sum(
    owner: TrainingGroup, call: BackwardCall, nodes: list[Any], microbatch: float | None
) -> None:
    """Makes these terms add up over the ranks and microbatches, rather than be averaged.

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
        call.scale_for_parameters(factor, owner.steppers)
        whole = list(filter(sources.is_whole, loss_terms.read_head(*call.losses).terms))
        for node in whole:
            call.scale(node, 1 / factor)
        of_terms, of_rest = dict.fromkeys(whole, 1.0), inverse_share
    if local_parameters.may_exist(owner):
        local_parameters.undo_factors(owner, call, of_terms, of_rest)


def _head_of(owner: TrainingGroup, call: BackwardCall, rows: float) -> Head:
    """Leaves out the sums that need no scaling."""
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


def _declared_reductions(steppers: list["Stepper"], call: BackwardCall) -> set[str]:
    if all(stepper.settings.loss_reduction == "auto" for stepper in steppers):
        return {"auto"}
    reached = call.reached(steppers)
    if len(declared := {each.settings.loss_reduction for each in reached}) > 1:
        # Optimizers may share a model, and a later one takes parameters from an earlier one.
        owners = {id(p): each for each in reached for p in each.replica.optimized}
        updating = [owners[id(leaf)] for leaf in call.leaves() if id(leaf) in owners]
        updating += [each for each in reached if each.replica.shards]
        declared = {each.settings.loss_reduction for each in updating} or declared
    if len(declared) > 1 and "sum" in declared:
        raise DplError(_DECLARED_DIFFERENTLY)
    return declared or {"auto"}


def _is_undeclared_stage(steppers: list["Stepper"], call: BackwardCall) -> bool:
    """A declared sum is scaled in each of its stages, and any other loss in its first alone."""
    is_mixed = {"sum", "auto"} <= {stepper.settings.loss_reduction for stepper in steppers}
    return is_mixed and not call.losses and bool(call.reached(steppers))
