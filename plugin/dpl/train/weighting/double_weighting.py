"""Refuses a loss in which the script weights the ranks by their counts itself, as for DDP.

dpl would weight them again. It cannot just leave that out, since the loss may also be meant as a
sum. The ranks compare their factors about as often as the drift check waits for the GPU.
"""

import math

from dpl.comm.builders import values_if_all_give_one
from dpl.comm.engine.operation import Header
from dpl.train.group import TrainingGroup
from dpl.train.replicas.drift import is_due
from dpl.train.weighting import sources, terms
from dpl.train.weighting.backward_call import BackwardCall
from dpl.train.weighting.loss_terms import Head

_HEADER = Header("factors", "comparison of the loss's factors")
_WEIGHTED_TWICE = (
    "this loss multiplies a mean by its own count on each rank, and dpl weights the ranks by that "
    "count already. If the factor is there to weight the ranks, leave it out, or give the loader "
    'auto_weight=False. If it is to make a sum, give DistributedOptimizer loss_reduction="sum". '
    'If it is to make a mean over the samples, give loss_reduction="mean".'
)
_WHOLE_COUNT = (
    "this loss divides a rank's sum by a count that is already added up over the ranks. dpl adds "
    "up the counts itself, so the gradient would be too small. Leave the all-reduce out, and with "
    "it any factor that holds the number of ranks."
)
_MOST_TERMS = 8  # since reading each one waits for the GPU


def refuse_own_weights(owner: TrainingGroup, head: Head, rows: float) -> None:
    """At some steps it is a round of its own, if the other ranks have such a loss too."""
    scaled = [mean for mean in head.means if mean.scalings][:_MOST_TERMS]
    # The steps of all optimizers are added up, since an idle one's count could stay due for ever.
    # They take turns, so a check lasts for as many steps as there are optimizers.
    steps = [stepper.drift.steps for stepper in owner.steppers] if scaled else []
    if not any(is_due(sum(steps) + ahead) for ahead in range(1, len(steps) + 1)):
        return
    own = tuple((rows, float(mean.denominator), mean.whole_factor()) for mean in scaled)
    given = values_if_all_give_one(owner.scheduler, _HEADER, own)
    for term in zip(*given, strict=False):
        if _is_weighted([each for each in term if all(each)]):
            owner.objections.refuse(_WEIGHTED_TWICE, owner.scheduler.rank == 0)


def refuse_whole_counts(owner: TrainingGroup, head: Head, call: BackwardCall) -> None:
    """Refuses a rank's sum that is divided by the result of an all-reduce."""
    for mean in head.means:
        if mean.divides and owner.history.is_sum_over_ranks(terms.constant_of(mean.node)):
            if terms.has_factor(mean, owner.scheduler.size):  # as in a script for DDP
                continue
            if not sources.depends_on_gather(mean.node) and call.reached(owner.steppers):
                owner.objections.refuse(_WHOLE_COUNT, owner.scheduler.rank == 0)


def _is_weighted(by_rank: list[tuple[float, float, float]]) -> bool:
    """Takes each rank's rows, count and factor. The factor may be the count, or that per row."""
    if not by_rank or _are_close([count for _, count, _ in by_rank], 1e-3):
        return False  # then the factor may differ for another reason, such as the rows
    for per_row in False, True:
        counts = [count / rows if per_row else count for rows, count, _ in by_rank]
        ratios = [factor / count for count, (*_, factor) in zip(counts, by_rank, strict=True)]
        if _are_close(ratios, 1e-5) and not _are_close(counts, 1e-3):
            return True
    return False


def _are_close(numbers: list[float], tolerance: float) -> bool:
    return math.isclose(min(numbers), max(numbers), rel_tol=tolerance)
