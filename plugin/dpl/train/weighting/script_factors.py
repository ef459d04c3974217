"""Refuses a loss whose own factors show that dpl would give the ranks wrong weights.

- The script weights the ranks by their counts itself, as for DDP, and dpl would do so again. It
  cannot just leave that out, since the loss may also be meant as a sum.
- The script divides a sum by a count that is a Python number, or multiplies it by one over a
  count. On one rank, that looks like any constant, so dpl weights the term by samples.
- The script scales a sum over the samples, but not by their number on this rank. It is then no mean
  over the share, as dpl would take it to be.

The factors travel with the counts, about as often as the drift check waits for the GPU.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, filterfalse
from operator import mul
from typing import Any, NamedTuple

from dpl.train.group import TrainingGroup
from dpl.train.losses import sources, terms
from dpl.train.losses.loss_terms import Head
from dpl.train.replicas.drift import is_due
from dpl.train.weighting.backward_call import BackwardCall

_WEIGHTED_TWICE = (
    "this loss multiplies a mean by its own count on each rank, and dpl weights the ranks by that "
    "count already. If the factor is there to weight the ranks, leave it out, or give a "
    "dpl.DataLoader auto_weight=False. If it is to make a sum, give DistributedOptimizer "
    'loss_reduction="sum". If it is to make a mean over the samples, give loss_reduction="mean".'
)
_WHOLE_COUNT = (
    "this loss divides a rank's sum by a count that is already added up over the ranks. dpl adds "
    "up the counts itself, so the gradient would be too small. Leave the all-reduce out, and with "
    "it any factor that holds the number of ranks."
)
_COUNT_AS_NUMBER = (
    "this loss divides a sum by a Python number, or multiplies it by a factor, that differs "
    "between the ranks or the microbatches, out of proportion to their samples. If that is a "
    "count, divide by it as a tensor, without .item(), or give the loader a weight_fn that returns "
    'it. To weight by samples, give DistributedOptimizer loss_reduction="mean".'
)
_STILL_A_SUM = (
    "this loss scales a sum over the samples by a constant or by the size of the whole batch, "
    "rather than by the size of this rank's share. So the ranks' losses may have to be added up. "
    'If so, give DistributedOptimizer loss_reduction="sum", or divide by len(x) where a mean is '
    'meant. If the loss is a mean over the share already, give loss_reduction="mean".'
)
_MOST_TERMS = 8  # since reading each one waits for the GPU
_Factors = tuple[float, float, float]  # a pass's rows, and two numbers of one term


class PassFactors(NamedTuple):
    means: tuple[_Factors, ...]
    sums: tuple[_Factors, ...]
    is_still_a_sum: bool


def read_factors(owner: TrainingGroup, head: Head, rows: float) -> tuple[PassFactors, ...]:
    """Returns nothing, unless the loss has factors and this step compares them."""
    if not (head.scalings and _is_due(owner)):
        return ()
    scaled = [mean for mean in head.means if mean.scalings][:_MOST_TERMS]
    sums = [node for node in head.others if terms.is_sum(node) and head.above[node]]
    sums = list(filterfalse(sources.is_whole, sums))
    if not (scaled or sums):
        return ()
    means = tuple((rows, float(m.denominator), terms.product_of(m.scalings)) for m in scaled)
    is_by_sample = rows and rows in head.divisors and len(sums) % rows == 0
    of_samples = set(sums) if is_by_sample else sources.terms_of_samples(sums, rows)
    of_sums = tuple(
        _factors_of_sum(head, node, 0 if node in of_samples else rows)
        for node in sums[:_MOST_TERMS]
    )
    # A loss is of one kind throughout, and a short batch may not fit a number that the script has.
    is_first = not all(stepper.drift.steps for stepper in owner.steppers)
    is_still_a_sum = is_first and any(
        _is_still_a_sum(head, node, rows, owner.weight.total)
        for node, factors in zip(sums, of_sums, strict=False)
        if all(factors)
    )
    return (PassFactors(means, of_sums, is_still_a_sum),)


def _is_due(owner: TrainingGroup) -> bool:
    # The steps of all optimizers are added up, since an idle one's count could stay due for ever.
    # They take turns, so a check lasts for as many steps as there are optimizers.
    steps = [stepper.drift.steps for stepper in owner.steppers]
    return any(is_due(sum(steps) + ahead) for ahead in range(1, len(steps) + 1))


def compare_factors(owner: TrainingGroup, passes: Sequence[PassFactors]) -> None:
    """Takes all ranks' passes over one batch."""
    if not passes:
        return
    if any(map(_is_weighted, _by_term([each.means for each in passes]))):
        owner.objections.refuse(_WEIGHTED_TWICE, owner.scheduler.rank == 0)
    if any(map(_is_over_count, _by_term([each.sums for each in passes]))):
        owner.objections.refuse(_COUNT_AS_NUMBER, owner.scheduler.rank == 0)
    elif any(each.is_still_a_sum for each in passes):
        owner.objections.refuse(_STILL_A_SUM, owner.scheduler.rank == 0)


def _by_term(by_pass: list[tuple[_Factors, ...]]) -> Iterator[list[_Factors]]:
    """Leaves out the passes that have fewer terms than others, or a 0 among a term's numbers."""
    most = max(map(len, by_pass), default=0)
    for term in zip(*(each for each in by_pass if len(each) == most), strict=True):
        yield list(filter(all, term))


def _factors_of_sum(head: Head, node: Any, rows: float) -> _Factors:
    """Gives 0 as the rows of a sum that is not over the whole share, so that it is not compared."""
    is_of_share = terms.spans(node, rows)
    divisions = [each for each in head.above[node] if isinstance(terms.divisor_of(each), float)]
    whole = terms.product_of(head.above[node])
    return rows if is_of_share else 0, terms.product_of(divisions) if divisions else whole, whole


def _is_still_a_sum(head: Head, node: Any, rows: float, all_rows: float) -> bool:
    """Only a torch loss is known to be over the samples, unless their whole number divides it."""
    scalings = head.above[node]
    divisors = [1 / abs(terms.product_of(each)) for each in (scalings, *([s] for s in scalings))]
    sizes = [n for n in accumulate(terms.input_shape(node), mul) if n % rows == 0]
    if any(_are_close((each, size), 1e-5) for each in divisors for size in (rows, *sizes)):
        return False
    if any(math.isclose(each, all_rows, rel_tol=1e-5) for each in divisors):
        return True
    is_per_row = any(_are_close((each, round(each / rows) * rows), 1e-5) for each in divisors)
    return terms.is_summed_loss(node) and not is_per_row


def refuse_whole_counts(owner: TrainingGroup, head: Head, call: BackwardCall) -> None:
    """Refuses a rank's sum that is divided by the result of an all-reduce."""
    for mean in head.means:
        if mean.divides and owner.history.is_sum_over_ranks(terms.constant_of(mean.node)):
            if terms.has_factor(mean, owner.scheduler.size):  # as in a script for DDP
                continue
            if not sources.depends_on_gather(mean.node) and call.reached(owner.steppers):
                owner.objections.refuse(_WHOLE_COUNT, owner.scheduler.rank == 0)


def _is_weighted(by_pass: list[_Factors]) -> bool:
    """Takes each pass's rows, count and factor. The factor may be the count, or that per row."""
    if not by_pass or _are_close([count for _, count, _ in by_pass], 1e-3):
        return False  # then the factor may differ for another reason, such as the rows
    for per_row in False, True:
        counts = [count / rows if per_row else count for rows, count, _ in by_pass]
        ratios = [factor / count for count, (*_, factor) in zip(counts, by_pass, strict=True)]
        if _are_close(ratios, 1e-5) and not _are_close(counts, 1e-3):
            return True
    return False


def _is_over_count(by_pass: list[_Factors]) -> bool:
    """Takes each pass's rows, the factor that the sum's divisions give, and its whole factor.

    The term is right if either factor is the same in all passes, alone or multiplied by the rows.
    """
    candidates = ((part, part * rows, whole, whole * rows) for rows, part, whole in by_pass)
    are_equal = [_are_close(each, 1e-5) for each in zip(*candidates, strict=True)]
    return bool(are_equal) and not any(are_equal)


def _are_close(numbers: Sequence[float], tolerance: float) -> bool:
    return math.isclose(min(numbers), max(numbers), rel_tol=tolerance)
