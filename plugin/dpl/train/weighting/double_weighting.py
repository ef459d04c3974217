"""Refuses a loss in which the script multiplies a mean by this rank's count, as one for DDP may.

dpl would weight it by that count again. It cannot just leave that out, since the product may also
be meant as a sum. The ranks compare their factors at the steps that wait for the GPU anyway.
"""

import math

from dpl.comm.builders import values_if_all_give_one
from dpl.comm.engine.operation import Header
from dpl.train.group import TrainingGroup
from dpl.train.replicas.drift import is_due
from dpl.train.weighting.loss_terms import Head

_HEADER = Header("factors", "comparison of the loss's factors")
_WEIGHTED_TWICE = (
    "this loss multiplies a mean by its own count on each rank, and dpl weights the ranks by that "
    "count already. If the factor is there to weight the ranks, leave it out, or give the loader "
    'auto_weight=False. If it is to make a sum, give DistributedOptimizer loss_reduction="sum".'
)


def refuse_own_weights(owner: TrainingGroup, head: Head) -> None:
    """At some steps it is a round of its own, if the other ranks have such a loss too."""
    if len(head.means) != 1 or not head.scalings:
        return
    if not any(is_due(stepper.drift.steps + 1) for stepper in owner.steppers):
        return
    count = float(head.means[0].denominator) if owner.weight.own else 0.0
    given = values_if_all_give_one(owner.scheduler, _HEADER, (count, head.whole_factor()))
    pairs = list(filter(all, given))
    counts, ratios = [count for count, _ in pairs], [factor / count for count, factor in pairs]
    if pairs and _are_close(ratios, 1e-5) and not _are_close(counts, 1e-3):
        owner.objections.refuse(_WEIGHTED_TWICE, owner.scheduler.rank == 0)


def _are_close(numbers: list[float], tolerance: float) -> bool:
    return math.isclose(min(numbers), max(numbers), rel_tol=tolerance)
