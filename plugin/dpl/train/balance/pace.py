"""Learns the ranks' speeds, and the fixed cost of a pass, from noisy times.

All ranks learn the speeds from the same numbers. The arithmetic rounds alike on all processors.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Pace(NamedTuple):
    """What has been measured. All ranks split a batch by the same one."""

    speeds: tuple[float, ...]
    most: tuple[float, ...]  # the samples, or padded tokens, for which each rank has the memory
    pass_cost: float | None = None


class _Test(NamedTuple):
    """A speed is changed if so many steps, but for the outliers, lie beyond it on one side."""

    steps: int
    outliers: int
    margin: float


# A large change is followed soon, and a small one only once it has lasted. With independent noise
# of 10%, each test is passed by chance less than once in a thousand steps.
_TESTS = _Test(5, 0, 1.10), _Test(12, 1, 1.03), _Test(32, 6, 1.015)


class Speeds:
    def __init__(self, ranks: int) -> None:
        self.values = np.ones(ranks)
        self._recent: deque[NDArray[np.float64]] = deque(maxlen=_TESTS[-1].steps)
        self._ages = np.zeros(ranks, dtype=np.int64)  # the steps since each rank's last change
        self._evidence = np.full(ranks, _TESTS[-1].steps)  # the steps that each value rests on

    def add(self, measured: NDArray[np.float64]) -> None:
        """Takes each rank's work per second in one step."""
        # What slows all ranks alike, such as a batch of larger images, says nothing of a rank.
        self._recent.append(measured / statistics.median((measured / self.values).tolist()))
        self._ages += 1
        recent = np.array(self._recent)
        for steps, outliers, margin in _TESTS:
            if steps <= len(recent):
                ordered = np.sort(recent[-steps:], axis=0)
                is_faster = ordered[outliers] > self.values * margin
                is_slower = ordered[-1 - outliers] * margin < self.values
                changed = (is_faster | is_slower) & (self._ages >= steps)
                # A new value is taken again, since a rank's speed depends a little on its share.
                # It is then made exact as there are more steps.
                taken = changed | ((self._evidence < steps) & (self._ages >= steps))
                self.values[taken], self._evidence[taken] = ordered[steps // 2, taken], steps
                self._ages[changed], self._evidence[changed] = 0, steps - 1


class PassCost:
    """Estimates on one rank what a pass costs beside its tokens, in tokens.

    Two passes of unlike sizes give one estimate. They are neighbours in time, so a change of the
    rank's speed spoils only one estimate, which the median ignores.
    """

    _FEWEST, _MOST = 8, 64  # estimates
    _UNLIKE = 1.25  # the least ratio of two sizes

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None
        self._estimates: deque[float] = deque(maxlen=self._MOST)

    def add(self, tokens: float, seconds: float) -> None:
        last, self._last = self._last, (tokens, seconds)
        if last is None:
            return
        (few, short), (many, long) = sorted([last, self._last])
        if many >= few * self._UNLIKE and short > 0:
            # Where the larger pass took no longer, the cost is too high to tell from these two.
            fixed = short * (many - few) / (long - short) - few if long > short else math.inf
            self._estimates.append(min(max(fixed, 1), 4 * many))

    @property
    def value(self) -> float:
        """It is 0 until enough is known."""
        return statistics.median(self._estimates) if len(self._estimates) >= self._FEWEST else 0
