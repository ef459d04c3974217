"""Refuses a loss whose own factors show that dpl would give the ranks wrong weights.

- The script weights the ranks by their counts itself, as for DDP, and dpl would do so again. It
  cannot just leave that out, since the loss may also be meant as a sum.
- The script divides a sum by a count that is a Python number, or multiplies it by one over a
  count. On one rank, that looks like any constant, so dpl weights the term by samples.
- dpl has to weight a mean by samples, and its count is out of proportion to those.

Passes note their factors about as often as the drift check waits for the GPU. The step's round then
compares them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse
from typing import Any, Literal, NamedTuple

from dpl.train.group import TrainingGroup
from dpl.train.losses import sources, terms
from dpl.train.losses.loss_terms import Head
from dpl.train.replicas.drift import is_due

_WEIGHTED_TWICE = (
    "this loss multiplies a mean by its own count on each rank, and dpl weights the ranks by that "
    "count already. If the factor is there to weight the ranks, leave it out, or give a "
    "dpl.DataLoader auto_weight=False. If it is to make a sum, give DistributedOptimizer "
    'loss_reduction="sum". If it is to make a mean over the samples, give loss_reduction="mean".'
)
_COUNT_AS_NUMBER = (
    "this loss divides a sum by a Python number, or multiplies it by a factor, that differs "
    "between the ranks or the microbatches, out of proportion to their samples. If that is a "
    "count, divide by it as a tensor, without .item(), or give the loader a weight_fn that returns "
    'it. To weight by samples, give DistributedOptimizer loss_reduction="mean".'
)
_UNUSED_COUNT = (
    "a batch's only pass, under no_sync(), was a mean over a count that differs between the ranks. "
    "Its graph does not show the samples, as when they are flattened or packed before the first "
    "trained layer. So dpl took it for a part of the share, and has not weighted it by its count. "
    "Give the loader a weight_fn that returns the count."
)
IN_A_PIPELINE = (
    "a pipeline weights its microbatches by their samples, but this loss_fn is a sum, or a mean "
    "over something else, as with ignore_index or a mask. Make it a mean, and give dpl.Pipeline a "
    "weight_fn that returns the count which it divides by."
)
_MOST_TERMS = 8  # since reading each one waits for the GPU
_MOST_NOTES = 256  # a script may never call step()
_Factors = tuple[float, float, float]  # a pass's rows, and two numbers of one term
# A "part" is a pass under no_sync() that may be over a part of the share.
Kind = Literal["share", "microbatches", "part", "pipeline"]


class PassFactors(NamedTuple):
    means: tuple[_Factors, ...]  # for each mean that its own count weights
    unused_counts: tuple[tuple[float, float], ...]  # for each other mean: its rows and count
    sums: tuple[_Factors, ...]


class NoteKey(NamedTuple):
    """The passes that have the same key, on any rank, are compared with each other."""

    batch: str
    kind: Kind
    number: int


Notes = tuple[tuple[NoteKey, tuple[PassFactors, ...]], ...]


def are_due(owner: TrainingGroup) -> bool:
    # The steps of all optimizers are added up, since an idle one's count could stay due for ever.
    # They take turns, so a check lasts for as many steps as there are optimizers.
    steps = [stepper.drift.steps for stepper in owner.steppers]
    return any(is_due(sum(steps) + ahead) for ahead in range(1, len(steps) + 1))


def read(head: Head, rows: float, by_counts: bool = True) -> list[PassFactors]:
    """Returns nothing if the loss has nothing to compare. Without `by_counts` it goes by rows."""
    scaled = [mean for mean in head.means if by_counts and mean.scalings][:_MOST_TERMS]
    by_rows = [] if by_counts or not rows or head.is_by_sample(rows) else head.means[:_MOST_TERMS]
    sums = [node for node in head.others if terms.is_sum(node) and head.above[node]]
    sums = list(filterfalse(sources.is_whole, sums if head.scalings else ()))
    if not (scaled or by_rows or sums):
        return []
    means = tuple((rows, float(m.denominator), terms.product_of(m.scalings)) for m in scaled)
    is_by_sample = rows and rows in head.divisors and len(sums) % rows == 0
    of_samples = set(sums) if is_by_sample else sources.terms_of_samples(sums, rows)
    of_sums = tuple(
        _factors_of_sum(head, node, 0 if node in of_samples else rows)
        for node in sums[:_MOST_TERMS]
    )
    unused = tuple((rows, float(mean.weight)) for mean in by_rows)
    return [PassFactors(means, unused, of_sums)]


def note(owner: TrainingGroup, kind: Kind, passes: list[PassFactors], batch: str = "") -> None:
    """Keeps the list of a rank's passes over its share, which may yet grow, for the next step."""
    batch = batch or ("" if owner.is_joined else owner.weight.batch)
    if len(noted := owner.loss_factors) < _MOST_NOTES:
        noted[NoteKey(batch, kind, sum(key[:2] == (batch, kind) for key in noted))] = passes


def take(owner: TrainingGroup) -> Notes:
    """A part's count is compared only if no other pass has followed on its batch."""
    if not (noted := owner.loss_factors):
        return ()
    owner.loss_factors, on_batch = {}, Counter(key.batch for key in noted)
    for key, passes in noted.items():
        if key.kind == "part" and on_batch[key.batch] > 1:
            passes[:] = [each._replace(unused_counts=()) for each in passes]
    return tuple((key, tuple(passes)) for key, passes in noted.items() if passes)


def objection(by_rank: Iterable[Notes]) -> str | None:
    alike: dict[NoteKey, list[PassFactors]] = defaultdict(list)
    for key, passes in chain.from_iterable(by_rank):
        alike[key] += passes
    for key, together in alike.items():
        if found := _fault_in(together):
            return IN_A_PIPELINE if key.kind == "pipeline" else found
    return None


def _fault_in(passes: list[PassFactors]) -> str | None:
    means, unused_counts, sums = zip(*passes, strict=True)
    if any(map(_is_weighted, _by_term(means))):
        return _WEIGHTED_TWICE
    if any(map(_is_out_of_proportion, _by_term(unused_counts))):
        return _UNUSED_COUNT
    return _COUNT_AS_NUMBER if any(map(_is_over_count, _by_term(sums))) else None


def _by_term(by_pass: Sequence[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """Leaves out the passes that have fewer terms than others."""
    most = max(map(len, by_pass))
    return zip(*(each for each in by_pass if len(each) == most), strict=True)


def _factors_of_sum(head: Head, node: Any, rows: float) -> _Factors:
    """Gives 0 as the rows of a sum that is not over the whole share, so that it is not compared."""
    is_of_share = terms.spans(node, rows)
    divisions = [each for each in head.above[node] if isinstance(terms.divisor_of(each), float)]
    whole = terms.product_of(head.above[node])
    return rows if is_of_share else 0, terms.product_of(divisions) if divisions else whole, whole


def _is_out_of_proportion(by_pass: Sequence[tuple[float, float]]) -> bool:
    """A count that is the same in all passes may be of something else, such as a weight's size."""
    counts, per_row = zip(*((count, count / rows) for rows, count in by_pass), strict=True)
    return not (_are_close(counts, 1e-5) or _are_close(per_row, 1e-5))


def _is_weighted(given: Iterable[_Factors]) -> bool:
    """Takes each pass's rows, count and factor. The factor may be the count, or that per row."""
    by_pass = list(filter(all, given))
    if not by_pass or _are_close([count for _, count, _ in by_pass], 1e-3):
        return False  # then the factor may differ for another reason, such as the rows
    for per_row in False, True:
        counts = [count / rows if per_row else count for rows, count, _ in by_pass]
        ratios = [factor / count for count, (*_, factor) in zip(counts, by_pass, strict=True)]
        if _are_close(ratios, 1e-5) and not _are_close(counts, 1e-3):
            return True
    return False


def _is_over_count(given: Iterable[_Factors]) -> bool:
    """Takes each pass's rows, the factor that the sum's divisions give, and its whole factor.

    The term is right if either factor is the same in all passes, alone or multiplied by the rows.
    """
    by_pass = filter(all, given)
    candidates = ((part, part * rows, whole, whole * rows) for rows, part, whole in by_pass)
    are_equal = [_are_close(each, 1e-5) for each in zip(*candidates, strict=True)]
    return bool(are_equal) and not any(are_equal)


def _are_close(numbers: Sequence[float], tolerance: float) -> bool:
    return math.isclose(min(numbers), max(numbers), rel_tol=tolerance)
