"""Decides how much a rank's backward pass counts, as it begins: see `weigh_pass`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train.graphs import Root
from dpl.train.group import TrainingGroup, training_groups
from dpl.train.losses import loss_terms
from dpl.train.weighting import (
    closures,
    grad_scaler,
    incoming,
    summed,
    term_factors,
)
from dpl.train.weighting.backward_call import BackwardCall
from dpl.train.weighting.checks import refusals

if TYPE_CHECKING:
    from dpl.train.microbatches.loop import MicrobatchLoop
    from dpl.train.step import Stepper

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
    if batch is not None and "mean" in declared:  # "mean" and "auto" agree on a plain mean
        plain = loss_terms.read_head(*call.losses)
        rows_of_mean = (loop.weight if loop else batch.rows_in(plain)) or 0
        refusals.require_mean_over_rows(owner, plain, rows_of_mean, _DECLARED_DIFFERENTLY)
        batch = None
    head = None
    if batch is not None:
        head = summed.read_head(owner, call, (loop and loop.weight) or batch.rows)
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
        summed.scale(owner, call, sums, loop.weight if loop else None)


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
