"""Turns the loss that a closure returns on each rank into the whole batch's."""

from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.train.group import TrainingGroup
from dpl.train.losses import loss_terms, sources
from dpl.train.losses.terms import leaves_out
from dpl.train.weighting import weights

if TYPE_CHECKING:
    from dpl.train.step import Stepper

_INEXACT_LOSS = (
    "LBFGS needs the whole batch's loss, but this closure returns a sum of terms that are means "
    "over different counts. Return the sum of dpl.average(term) for each of them."
)
_WHOLE_TERM_IN_A_SUM = (
    "LBFGS needs the whole batch's loss, but this closure returns a sum over this rank's samples "
    "plus a term that every rank has, such as a penalty. Return dpl.allreduce(summed.detach()) + "
    "penalty."
)


class ClosureResult(NamedTuple):
    loss: Any = None
    passes: list[Tensor] | None = None  # the losses of its backward calls, if they were kept


def call(stepper: "Stepper", closure: Callable[[], Any]) -> ClosureResult:
    """Keeps the passes only where a wrong loss does harm, as comparing with them waits for a GPU.

    A line search goes by the loss, and a sum that is added up twice is N times too large.
    """
    matters = _searches(stepper) or stepper.settings.loss_reduction == "sum"
    passes: list[Tensor] | None = [] if matters and len(stepper.ranks) > 1 else None
    stepper.closure_passes = passes
    try:
        return ClosureResult(closure(), passes)
    finally:
        stepper.closure_passes = None


@torch.enable_grad()
def note_pass(passes: list[Tensor], losses: list[Tensor]) -> None:
    passes += [each.reshape(()).clone() for each in losses]  # the script may reduce them in place


@no_compile
def whole_batch_loss(stepper: "Stepper", result: ClosureResult) -> Any:
    """Collective. The closure may return the losses of its passes, or the whole batch's already."""
    (loss, passes), owner = result, stepper.owner
    is_number = loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)
    if passes is None or not is_number:
        return loss if loss is None else _combine(stepper, loss)
    with torch.enable_grad():
        own = torch.stack([each.to(passes[0].device) for each in passes]).sum() if passes else loss
    is_own = _holds_on_all(owner, bool(passes) and _are_close(loss, own))
    if is_own and weights.total_of(float(owner.weight.own > 0), owner.group) > 1:
        whole = _combine(stepper, own)
        return whole.to(loss).reshape(loss.shape) if isinstance(loss, Tensor) else float(whole)
    mean = weights.weighted_mean(loss, owner.weight.own, owner.group)
    return mean if _holds_on_all(owner, _are_close(loss, mean)) else _combine(stepper, loss)


def _combine(stepper: "Stepper", loss: Any) -> Any:
    """Adds up the ranks' losses, or averages them as the closure's batches are weighted."""
    owner, group = stepper.owner, stepper.owner.group
    head, rows = weights.head_of_result(loss, group)
    is_summed = head is not None and head.sums and not (head.means or head.others)
    is_summed = is_summed or stepper.settings.loss_reduction == "sum"
    terms = loss_terms.read_head(loss).terms if is_summed and weights.has_graph(loss) else []
    whole = list(filter(sources.is_whole, terms))
    if is_summed and not (whole and whole == terms):
        if whole and _searches(stepper) and owner.scheduler.size > 1:
            owner.objections.refuse(_WHOLE_TERM_IN_A_SUM)
        counts = float(owner.weight.own > 0)
        return weights.weighted_mean(loss, counts, group) * weights.total_of(counts, group)
    has_count = head and rows and _searches(stepper) and not head.is_by_sample(rows)
    if head and has_count and not head.has_one_count():
        is_masked = any(leaves_out(mean, rows) for mean in head.means)
        owner.objections.refuse_if(is_masked, _INEXACT_LOSS)
    if owner.tracker:
        return owner.tracker.weight.closure_loss(loss)
    return weights.average(loss, group=group)


def _searches(stepper: "Stepper") -> bool:
    return isinstance(stepper.optimizer, torch.optim.LBFGS)


def _holds_on_all(owner: TrainingGroup, holds: bool) -> bool:
    """Collective. It leaves out the ranks at weight 0."""
    return not weights.total_of(float(owner.weight.own > 0 and not holds), owner.group)


def _are_close(first: Any, second: Any) -> bool:
    a, b = (torch.as_tensor(each).detach().double().cpu() for each in (first, second))
    return torch.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
