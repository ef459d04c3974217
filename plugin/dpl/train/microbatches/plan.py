"""Deals a batch's samples out to the ranks by cost, and cuts each share into microbatches.

A microbatch is padded to its longest sample, so it costs `pass_cost + samples * cost(longest)`.
These are pure functions of the lengths, and take O(n log n) time. They use only arithmetic that
rounds alike on all processors, so every rank works out the same plan alone.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# The length at which attention costs as much as the rest: about six times a transformer's width.
_QUADRATIC_AT = 4096
_TOLERANCE = 0.002  # of the search for the least cost of the slowest rank


class Limits(NamedTuple):
    samples: int | None = None
    tokens: int | None = None  # with padding
    pass_cost: float = 0  # in tokens
    multiple_of: int = 1


def cost_of(lengths: Integers) -> NDArray[np.float64]:
    tokens = np.maximum(lengths, 1).astype(np.float64)
    return tokens * (1 + tokens / _QUADRATIC_AT)


def _capacities(lengths: Integers, limits: Limits) -> Integers:
    """Returns how many samples fit into a microbatch that is padded to each length."""
    most = np.full(len(lengths), min(limits.samples or len(lengths), len(lengths)))
    if limits.tokens is None:
        return most
    fitting: Integers = limits.tokens // np.maximum(lengths, 1)
    return fitting.clip(1, most)  # a limit that a rank has found may be less than one sample


def _in_units(lengths: Integers, limits: Limits) -> tuple[Integers, Limits]:
    """Treats each run of `multiple_of` sorted samples as one sample."""
    unit = limits.multiple_of
    samples = limits.samples and max(limits.samples // unit, 1)
    tokens = limits.tokens and limits.tokens // unit
    return lengths[::unit], Limits(samples, tokens, limits.pass_cost / unit)


def cost_of_cut(lengths: Integers, sizes: Sequence[int], pass_cost: float) -> float:
    starts = np.cumsum([0, *sizes])[:-1]
    return math.fsum(pass_cost + cost_of(lengths[starts]) * sizes)


def cut(lengths: Integers, limits: Limits) -> list[int]:
    """Returns the sizes of the cheapest microbatches for samples that come longest first."""
    sizes = [size * limits.multiple_of for size in _cut(*_in_units(lengths, limits))]
    return [*sizes[:-1], len(lengths) - sum(sizes[:-1])] if sizes else []


def _cut(lengths: Integers, limits: Limits) -> list[int]:
    """Does as `cut`, with no regard for `multiple_of`.

    The cost of the first j samples is the least, over the last microbatch's start i, of a line in
    j. A later start has a flatter line and more room, so once it is the better one it stays so.
    """
    costs: list[float] = cost_of(lengths).tolist()
    room: list[int] = _capacities(lengths, limits).tolist()
    offsets: list[float] = []  # of each start's line
    starts = [0]  # of the last microbatch, for each j
    candidates: deque[tuple[int, int]] = deque()  # a start, and the j from which it is the best
    best = 0.0

    def overtakes(earlier: int, later: int) -> int:
        full = earlier + room[earlier] + 1
        gap, slope = offsets[later] - offsets[earlier], costs[earlier] - costs[later]
        if gap >= slope * full:
            return full
        return int(gap // slope) + 1 if gap > 0 else 0

    for start, cost in enumerate(costs):
        offsets.append(best + limits.pass_cost - start * cost)
        since = 0
        while candidates and (since := overtakes(candidates[-1][0], start)) <= candidates[-1][1]:
            candidates.pop()
        candidates.append((start, since))
        while len(candidates) > 1 and candidates[1][1] <= start + 1:
            candidates.popleft()
        starts.append(first := candidates[0][0])
        best = offsets[first] + (start + 1) * costs[first]

    sizes, end = [], len(costs)
    while end:
        sizes.append(end - starts[end])
        end = starts[end]
    return sizes[::-1]


def deal(lengths: Integers, speeds: Sequence[float], limits: Limits) -> list[Integers]:
    """Returns each rank's samples as positions in the batch, longest first.

    A rank gets none only where the batch is too small to give each some.
    """
    order, unit = np.argsort(-lengths, kind="stable"), limits.multiple_of
    units, limits = _in_units(lengths[order], limits)
    if len(speeds) == 1 or len(units) <= len(speeds):
        holders = np.arange(len(units)) % len(speeds)
    else:
        # The longest samples go to the fastest ranks.
        ranks = sorted(range(len(speeds)), key=lambda rank: -speeds[rank])
        dealer = _Dealer(units, [speeds[rank] / speeds[ranks[0]] for rank in ranks], limits)
        holders = np.empty(len(units), dtype=np.int64)
        for rank, hand in zip(ranks, dealer.best(), strict=True):
            holders[hand.long] = holders[hand.short] = rank
    holders = holders[np.arange(len(order)) // unit]
    ends = np.bincount(holders, minlength=len(speeds)).cumsum()
    return np.split(order[np.argsort(holders, kind="stable")], ends[:-1])


class _Hand(NamedTuple):
    """One rank's samples, in the sorted batch."""

    long: slice
    short: slice  # one more microbatch, where no further long sample would fit
    time: float  # its cost over the rank's speed


class _Dealer:
    """Fills one rank after another up to a time, and bisects for the least that will do."""

    def __init__(self, lengths: Integers, speeds: list[float], limits: Limits) -> None:
        """The speeds fall from 1."""
        costs, room = cost_of(lengths), _capacities(lengths, limits)
        self._speeds, self._pass_cost = speeds, limits.pass_cost
        self._costs: list[float] = costs.tolist()
        self._room: list[int] = room.tolist()
        self._sizes: list[int] = _sizes_that_pay(costs, room, limits.pass_cost).tolist()

    def best(self) -> list[_Hand]:
        low = max(math.fsum(self._costs) / math.fsum(self._speeds), self._costs[0])
        low += self._pass_cost
        gap = self._costs[0] + self._pass_cost
        while not (hands := self._fill(low + gap)):
            low, gap = low + gap, 2 * gap
        while (high := max(each.time for each in hands)) - low > _TOLERANCE * high:
            if better := self._fill(middle := (low + high) / 2):
                hands = better
            else:
                low = middle
        return self._fill(high, top_up=False) or hands

    def _fill(self, time: float, top_up: bool = True) -> list[_Hand] | None:
        hands, begin, end = [], 0, len(self._costs)
        for place, speed in enumerate(self._speeds):
            later_ranks, budget = len(self._speeds) - 1 - place, time * speed
            stop, cost = self._take_long(begin, end - later_ranks, budget)
            short = self._take_short(end, end - later_ranks - stop, budget - cost) if top_up else 0
            if short:
                cost += self._pass_cost + short * self._costs[end - short]
            if not cost:  # the rank is too slow for even one sample
                return None
            hands.append(_Hand(slice(begin, stop), slice(end - short, end), cost / speed))
            begin, end = stop, end - short
        return hands if begin == end else None

    def _take_long(self, begin: int, end: int, budget: float) -> tuple[int, float]:
        costs, fixed, spent = self._costs, self._pass_cost, 0.0
        while begin < end and (affordable := int((budget - spent - fixed) // costs[begin])) > 0:
            most = min(affordable, self._room[begin], end - begin)
            size = min(most, self._sizes[begin])
            # What follows may be too little to repay a pass of its own.
            if (most - size) * (costs[begin] - costs[begin + most - 1]) <= fixed and (
                most in (affordable, end - begin)
            ):
                size = most
            spent += fixed + size * costs[begin]
            begin += size
        return begin, spent

    def _take_short(self, end: int, most: int, budget: float) -> int:
        def cost(size: int) -> float:
            fits = size <= self._room[end - size]
            return self._pass_cost + size * self._costs[end - size] if fits else math.inf

        if most < 1 or cost(1) > budget:
            return 0
        most = min(most, int(budget // self._costs[end - 1]) + 1)
        return bisect_right(range(1, most + 1), budget, key=cost)


def _sizes_that_pay(costs: NDArray[np.float64], room: Integers, pass_cost: float) -> Integers:
    """For each start, finds the largest microbatch whose padding costs no more than a pass."""
    starts, sums = np.arange(len(costs)), np.concatenate([[0], np.cumsum(costs)])
    low, high = np.ones_like(room), np.minimum(room, len(costs) - starts)
    while (low < high).any():
        size = (low + high + 1) // 2
        pays = size * costs - (sums[starts + size] - sums[starts]) <= pass_cost
        low, high = np.where(pays, size, low), np.where(pays, high, np.maximum(size - 1, low))
    return low
