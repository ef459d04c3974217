"""Refuses the losses of which one rank can tell that dpl cannot weight them.

script_factors.py has the checks that need all ranks' losses.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dpl.train.group import TrainingGroup
from dpl.train.losses import loss_terms, sources, terms
from dpl.train.losses.loss_terms import Head
from dpl.train.losses.terms import MeanTerm, leaves_out
from dpl.train.weighting.backward_call import BackwardCall
from dpl.train.weighting.checks import hidden_counts, negatives, script_factors

if TYPE_CHECKING:
    from dpl.train.weighting.term_factors import AnyBatch

_FUNCTION_OF_A_MEAN = (
    "this loss is a function of a mean that leaves out some elements, as with ignore_index or a "
    "mask. dpl can weight such a mean by its count only where it is added, or multiplied by a "
    "constant. To weight the whole loss by that count, give the loader a weight_fn that returns "
    'it. To weight the ranks by their samples, give DistributedOptimizer loss_reduction="mean".'
)
_WHOLE_COUNT = (
    "this loss divides a rank's sum by a count that is already added up over the ranks. dpl adds "
    "up the counts itself, so the gradient would be too small. Leave the all-reduce out, and with "
    "it any factor that holds the number of ranks."
)


def check_loss(
    owner: TrainingGroup, batch: "AnyBatch", head: Head, rows: int, call: BackwardCall
) -> None:
    """For a pass that is weighted by what its loss shows."""
    for mean in _means_inside_functions(head, rows):
        if call.reached(owner.steppers) and not sources.depends_on_gather(mean.node):
            owner.objections.refuse_if(leaves_out(mean, rows), _FUNCTION_OF_A_MEAN)
    hidden_counts.refuse_if_masked(owner, head, rows, call)
    if batch.is_known:
        _refuse_whole_counts(owner, head, call)
    # A loss is of one kind throughout, and a single batch could look like any by chance.
    if not all(stepper.drift.steps for stepper in owner.steppers):
        all_rows = batch.share.total * (1 if batch.is_known else rows)
        negatives.refuse_in_batch_negatives(owner, head, rows, all_rows)


def require_mean_over_rows(owner: TrainingGroup, head: Head, rows: float, message: str) -> None:
    owner.objections.refuse_if(bool(head.sums), message)
    if rows and not head.is_by_sample(rows):
        for mean in (*head.means, *_means_inside_functions(head, rows)):
            owner.objections.refuse_if(leaves_out(mean, rows), message)


def check_in_pipeline(
    owner: TrainingGroup, loss_fn: Callable[[Any, Any], Tensor], sizes: list[int]
) -> Callable[[Any, Any], Tensor]:
    """Wraps `loss_fn`, wherever the weights rest on its being a mean over rows.

    A pipeline's first backward pass begins before all the counts are known.
    """
    has_replicas = owner.scheduler.size > 1 and owner.tracker and owner.tracker.in_use_by_rows
    is_declared = any(each.settings.loss_reduction == "mean" for each in owner.steppers)
    if is_declared or not (len(sizes) > 1 or has_replicas):
        return loss_fn
    passes: list[script_factors.PassFactors] = []
    if is_due := script_factors.are_due(owner):
        own_batch = "" if has_replicas else f"rank {owner.scheduler.rank}'s own batch"
        script_factors.note(owner, "pipeline", passes, own_batch)
    sizes_left = iter(sizes)

    def checked(output: Any, y: Any) -> Tensor:
        loss, rows = loss_fn(output, y), next(sizes_left)
        if isinstance(loss, Tensor) and loss.numel() == 1 and rows and loss.grad_fn is not None:
            head = loss_terms.read_head(loss)
            require_mean_over_rows(owner, head, rows, script_factors.IN_A_PIPELINE)
            if is_due:
                passes.extend(script_factors.read(head, rows, by_counts=False))
        return loss

    return checked


def _means_inside_functions(head: Head, rows: float) -> Iterator[MeanTerm]:
    """A function of each sample's own mean is right, and that may be all that a single row has."""
    means = list(filter(None, map(terms.as_mean, head.scalars_inside_others() if rows > 1 else ())))
    of_samples = sources.terms_of_samples((mean.node for mean in means), rows) if means else ()
    return (mean for mean in means if mean.node not in of_samples)


def _refuse_whole_counts(owner: TrainingGroup, head: Head, call: BackwardCall) -> None:
    """Refuses a rank's sum that is divided by the result of an all-reduce."""
    for mean in head.means:
        if mean.divides and owner.history.is_sum_over_ranks(terms.constant_of(mean.node)):
            if terms.has_factor(mean, owner.scheduler.size):  # as in a script for DDP
                continue
            if not sources.depends_on_gather(mean.node) and call.reached(owner.steppers):
                owner.objections.refuse(_WHOLE_COUNT, owner.scheduler.rank == 0)
