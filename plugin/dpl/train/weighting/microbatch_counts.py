"""Makes the microbatches' losses one mean over the whole batch's count, such as its tokens.

That count is known only after the last forward pass. So each microbatch's gradient is multiplied
by its own count as it arrives, and the sum is divided by the whole count at the end. This scales
whole gradients, so it is right only if the counts of all the loss's terms are in proportion.

Usually the division comes after the reduction, so that buckets can leave during backward. It comes
*early*, before the reduction, where `p.grad` has held something since before the loop.
"""

import math
from itertools import chain

from torch import Tensor

from dpl.train.gradients.fusion import any_in_float16
from dpl.train.gradients.pending_scale import Scalar, is_same
from dpl.train.group import TrainingGroup
from dpl.train.losses.loss_terms import Head
from dpl.train.losses.terms import MeanTerm
from dpl.train.replicas.local import is_local
from dpl.train.weighting import count_round, counts
from dpl.train.weighting.backward_call import BackwardCall
from dpl.train.weighting.checks import script_factors
from dpl.train.weighting.count_round import Counted
from dpl.train.weighting.earlier_gradients import EarlierGradients

_SUMS = "excess", "spread squared", "spread times count", "count squared", "counted rows", "rows"
_EARLY = "divides early"
_REMEDY = (
    "Give the loader a weight_fn that returns the count by which the whole loss is to be weighted, "
    'or give DistributedOptimizer loss_reduction="mean" to weight it by samples.'
)
_OUT_OF_PROPORTION = (
    "the terms of this loss are means over different things, such as tokens and samples, and the "
    f"microbatches have them in different proportions. A microbatch has one weight. {_REMEDY}"
)
_OVER_NOTHING = (
    "a term of this loss is over nothing in the whole batch. The microbatches are weighted by its "
    f"count, so the other terms would be lost. {_REMEDY}"
)
_HELD_BACK = (
    "set_requires_gradient_sync(False) holds FSDP's gradients back beyond the loop over "
    f"microbatches, so they cannot be divided by the loss's count. Leave that on. {_REMEDY}"
)


class MicrobatchCounts:
    """Follows one loop over microbatches."""

    def __init__(self, owner: TrainingGroup, earlier: EarlierGradients) -> None:
        self._owner, self._earlier = owner, earlier
        self._is_early: bool | None = None  # decided at the first backward call
        self._was_held_back = False
        self._late_factor: Scalar = 1.0
        self._totals: list[Scalar] | None = None  # of `_SUMS`, over the ranks
        self.begin()

    def begin(self) -> None:
        """Starts on the rank's share, or starts it again."""
        self._rows: list[float] = []
        self._counts: list[list[Scalar]] = []  # of each microbatch's terms; the first is its weight
        self._counted: set[int] = set()  # the microbatches whose losses have a count
        self._factors: list[script_factors.PassFactors] = []
        self._unit: Scalar = 1.0  # what the gradients are divided by for now

    # The backward calls.

    def add_microbatch(self, head: Head, rows: float, call: BackwardCall) -> tuple[Scalar, Scalar]:
        """Takes a microbatch's first call. Returns its count, and that as a weight for now."""
        if self._is_early is None:
            self._prepare()
        is_by_sample = bool(rows and head.means) and head.is_by_sample(rows)
        has_count = bool(rows and head.means) and not is_by_sample
        if head.scalings and not is_by_sample and script_factors.are_due(self._owner):
            self._factors += script_factors.read(head, rows)
        self._rows.append(rows)
        self._counts.append(self._counts_of(head, call) if has_count else [rows])
        count = weight = self._counts[-1][0]
        # With about one sample's count as the unit, what was there before is not rounded away.
        # FSDP adds up the ranks' gradients in each pass, so there all need the same unit.
        if self._is_early and rows and len(self._rows) == 1 and not self._shards():
            self._unit = counts.unless_zero(count, rows) / rows
        if has_count and (first := head.means[0]).divides:
            weight = _divisor_in_pass(first) * counts.plain_if_on_cpu(first.further_product)
        return count, weight if is_same(self._unit, 1) else weight / self._unit

    def add_call(self, head: Head, call: BackwardCall) -> None:
        """Takes a further call of the same microbatch, as in a backward pass in stages."""
        if (rows := self._rows[-1]) and not head.is_by_sample(rows):
            self._counts[-1] += self._counts_of(head, call)

    def _prepare(self) -> None:
        sets, shared = self._owner.gradient_sets, self._shared()
        self._is_early = (
            self._owner.scheduler.size == 1
            or any(each.is_local or not each.syncing for each in sets)
            or any(parameter.grad is not None for parameter in shared)
            # Counts in the thousands could overflow float16, so it needs a unit too.
            or any_in_float16(shared)
        )
        self._was_held_back = self._fsdp_holds_back()
        self._earlier.keep(self._shards())

    def _counts_of(self, head: Head, call: BackwardCall) -> list[Scalar]:
        for mean in head.means:
            self._counted.add(len(self._rows) - 1)
            if mean.divides:
                is_over_something = counts.plain_if_on_cpu(mean.further_product) != 0
                call.replace_division(mean.node, is_over_something / _divisor_in_pass(mean))
        found = [counts.plain_if_on_cpu(mean.weight) for mean in head.means]
        return [*found, self._rows[-1]] if head.others or head.sums else found

    @property
    def has_counts(self) -> bool:
        return bool(self._counted)

    # The end of the loop.

    def before_reduction(self, meets: bool) -> None:
        """Collective if `meets`."""
        owner, own = self._owner, self._own_sums()
        totals, is_early = own if self._counted else None, True
        if meets and script_factors.are_due(owner):
            script_factors.note(owner, "microbatches", self._factors)
        if meets and owner.scheduler.size > 1:
            note = _EARLY if self._is_early else ""
            said = Counted(_SUMS if self._counted else (), note=note)
            found = count_round.add_up(owner, count_round.UNREDUCED, said, own)
            if (summed := found.counts) is not None:
                totals = summed.tolist() if summed.is_cpu else list(summed.unbind())
                is_early = _EARLY in found.notes
        if totals is None:
            return
        factor, reached = self._unit * _rows_per_count(totals), self._earlier.reached
        if owner.reducer and not all(is_local(reached[key]) for key in self._not_shared()):
            owner.reducer.follow_parameters()  # they may be new in the model
        own_keys = self._not_shared()
        if own_keys:
            own_factor = self._unit * _rows_per_count(own)
            self._earlier.scale_added([reached[key] for key in own_keys], own_factor)
        if is_early:
            self._earlier.scale_added([reached[key] for key in reached.keys() - own_keys], factor)
        else:
            self._late_factor = factor
        self._totals = totals

    def after_reduction(self) -> None:
        if not is_same(self._late_factor, 1):
            self._earlier.scale_added(self._shared(), self._late_factor)
        if (totals := self._totals) is not None:
            self._check(totals)

    def _own_sums(self) -> list[Scalar]:
        rows = sum(self._rows)
        own = [each[0] for each in self._counts]
        spreads = [_spread(*each) for each in self._counts]
        count = counts.dot(own, [1.0] * len(own))
        products = counts.dot(spreads, spreads), counts.dot(spreads, own), counts.dot(own, own)
        counted_rows = sum(self._rows[number] for number in self._counted)
        return [count - rows, *products, counted_rows, rows]

    def _check(self, totals: list[Scalar]) -> None:
        excess, spreads, products, squares, counted_rows, rows = totals
        objections, speaks = self._owner.objections, self._owner.scheduler.rank == 0
        # Two lists are in proportion just where the Cauchy-Schwarz inequality is an equation.
        differ = spreads * squares - products * products > 1e-11 * (spreads + squares) * squares
        lacks_term = (counted_rows != rows) & (excess != 0)
        objections.refuse_if(differ | lacks_term, _OUT_OF_PROPORTION, speaks)
        objections.refuse_if((squares == 0) & (spreads != 0), _OVER_NOTHING, speaks)
        if self._was_held_back or self._fsdp_holds_back():
            objections.refuse_if(excess != 0, _HELD_BACK, speaks)

    def _shards(self) -> list[Tensor]:
        steppers = self._owner.steppers
        return [p for each in steppers for _, p in each.replica.inventory.sharded]

    def _shared(self) -> list[Tensor]:
        """Lists the parameters whose gradients the ranks add up."""
        reduced = (each.parameters for each in self._owner.gradient_sets if each.reduces)
        return [*chain.from_iterable(reduced), *self._shards()]

    def _not_shared(self) -> set[int]:
        return self._earlier.reached.keys() - map(id, self._shared())

    def _fsdp_holds_back(self) -> bool:
        return any(model.holds_gradients_back for model in self._owner.fsdp_models)


def _spread(first: Scalar, *others: Scalar) -> Scalar:
    """With irrational factors, one term's distance from the first cannot make up for another's."""
    return sum((count - first) * math.log(place) for place, count in enumerate(others, 2))


def _divisor_in_pass(mean: MeanTerm) -> Scalar:
    """A sum has a gradient even where its count is 0, as a loss over the positive anchors has."""
    return counts.unless_zero(counts.plain_if_on_cpu(mean.denominator), 1)


def _rows_per_count(sums: list[Scalar]) -> Scalar:
    excess, *_, rows = sums
    return rows / counts.unless_zero(rows + excess, 1)
