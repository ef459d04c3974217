"""Reads the runs' logs, and finds the first step in which more than rounding sets them apart."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from dpl_launcher.runtime.compare import log
from dpl_launcher.runtime.compare.log import LogEntry

Moment = tuple[int, int]  # an optimizer's number, and its step
Sketch = list[float]
_TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4, "float64": 1e-6}
# A gap counts only if it is this many times what another rounding makes in one process.
_TIMES_ROUNDING = 4
# A gradient may be nothing but rounding, as that of a bias before batch norm is. So each is
# measured against at least this part of a typical one's length.
_LEAST_LENGTH = 0.3


class Recording:
    """What one run's ranks have logged."""

    def __init__(self, paths: list[str]) -> None:
        self.path, self.size = paths[0], len(paths)
        self._logs = [[e for e in log.entries(path) if e["kind"] != "tensor"] for path in paths]
        self.optimizers = self.of_kind("optimizer")
        self.steps: dict[Moment, LogEntry] = {tuple(e["moment"]): e for e in self.of_kind("step")}

    def of_kind(self, kind: str) -> list[LogEntry]:
        return [entry for entry in self._logs[0] if entry["kind"] == kind]

    def inputs(self, moment: Moment) -> list[LogEntry]:
        """Returns an entry for each rank that has made the step."""
        listed = (entry for each in self._logs for entry in each if entry["kind"] == "inputs")
        return [entry for entry in listed if tuple(entry["moment"]) == moment]

    def precision(self, moment: Moment) -> str:
        """Names the coarsest dtype that the step's gradients have passed through."""
        dtypes = *self.steps[moment]["dtypes"], self.optimizers[moment[0]]["compression"]
        return next((name for name in _TOLERANCES if f"torch.{name}" in dtypes), "float32")


class Gaps(NamedTuple):
    """How far one quantity of one step is from that of one process, relative to its size."""

    moment: Moment
    quantity: str
    by_name: dict[str, float]
    tolerance: float
    rounding: dict[str, float]  # the gaps that another rounding makes, where that was measured

    @property
    def excessive(self) -> dict[str, float]:
        return {
            name: gap
            for name, gap in self.by_name.items()
            if gap > max(self.tolerance, _TIMES_ROUNDING * self.rounding.get(name, 0))
        }


def find_difference(
    ranks: Recording, one: Recording, again: Recording | None = None
) -> Gaps | None:
    return next((gaps for gaps in all_gaps(ranks, one, again) if gaps.excessive), None)


def all_gaps(ranks: Recording, one: Recording, again: Recording | None = None) -> Iterator[Gaps]:
    """`again` is a second run of one process, with another rounding."""
    rounding: dict[tuple[int, str], dict[str, float]] = {}
    for each in all_gaps(again, one) if again else ():
        largest = rounding.setdefault((each.moment[0], each.quantity), {})
        for name, gap in each.by_name.items():
            largest[name] = max(gap, largest.get(name, 0))
    for moment in filter(one.steps.__contains__, ranks.steps):
        for quantity in log.QUANTITIES:
            found, expected = ranks.steps[moment][quantity], one.steps[moment][quantity]
            tolerance = _TOLERANCES[ranks.precision(moment)]
            if quantity == "norms" and len(found) != len(expected):
                continue  # rank 0 had no data, and left out its clipping with its pass
            if quantity == "updates":  # a small update is only a few units in a weight's last place
                tolerance **= 0.5
            elif quantity == "options":
                tolerance = _TOLERANCES["float32"]
            by_name = gaps_between(found, expected, quantity in ("gradients", "updates"))
            of_rounding = rounding.get((moment[0], quantity), {})
            yield Gaps(moment, quantity, by_name, tolerance, of_rounding)


def gaps_between(
    found: dict[str, Sketch], expected: dict[str, Sketch], of_like_size: bool
) -> dict[str, float]:
    """A tensor that one side lacks counts as zeros."""
    lengths = [each for each in map(length, expected.values()) if math.isfinite(each)]
    least = _LEAST_LENGTH * length(lengths) / math.sqrt(len(lengths) or 1) if of_like_size else 0
    return {
        name: _gap(found.get(name, []), expected.get(name, []), least) for name in expected | found
    }


def length(sketch: Sketch) -> float:
    return math.hypot(*sketch)


def _gap(found: Sketch, expected: Sketch, least: float) -> float:
    are_finite = {math.isfinite(length(found)), math.isfinite(length(expected))}
    if False in are_finite:
        return math.inf if True in are_finite else 0.0
    distance = length([a - b for a, b in zip_longest(found, expected, fillvalue=0.0)])
    return distance and distance / (max(length(expected), least) or distance)
