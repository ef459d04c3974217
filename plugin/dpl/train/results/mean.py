"""Adds up a weighted mean on each rank, and communicates only when the result is asked for."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm import builders, world
from dpl.comm.engine.operation import Header
from dpl.comm.no_compile import no_compile
from dpl.train.contents.walk import nested
from dpl.train.group import training_group
from dpl.train.weighting import weights

Value = float | Tensor


class _Sum(NamedTuple):
    terms: Value  # each value times its weight; a tensor stays on its device, so nothing waits
    weight: float
    dtype: torch.dtype | None  # of the mean; None for numbers

    def plus(self, other: "_Sum", path: tuple[Hashable, ...]) -> "_Sum":
        shapes = [tuple(getattr(each.terms, "shape", ())) for each in (self, other)]
        if shapes[0] != shapes[1]:
            name = f"the values of {path[-1]!r}" if path else "the values"
            raise ValueError(f"{name} in a dpl.Mean have shapes {shapes[0]} and {shapes[1]}")
        return _Sum(self.terms + other.terms, self.weight + other.weight, self.dtype or other.dtype)


class Mean:
    """The mean of a value over many batches and all ranks, such as a validation loss.

    Not collective. Each update counts with the weight of the batch or microbatch in use, so filler
    does not count, and the ranks may make different numbers of updates.

    Args:
        group: The loader's group. By default, all ranks.

    Example:
        mean = dpl.Mean()
        for share in dpl.DataLoader(range(5), batch_size=2):
            mean.update(share.double().mean())
        assert mean.compute() == 2
    """

    def __init__(self, group: world.Group | None = None) -> None:
        self._group = group
        self._sums: dict[tuple[Hashable, ...], _Sum] = {}  # by the keys that lead to the value

    @no_compile
    def update(self, value: Value | Mapping[Any, Any], weight: Value | None = None) -> None:
        """Adds this rank's value.

        Not collective. A value at weight 0 is left out, so it may be NaN.

        Args:
            value: A number, a tensor or a dict of them: a mean over this rank's samples or tokens.
            weight: The number of terms in that mean. By default, this rank's current weight. On
                filler it counts as 0.

        Example:
            mean = dpl.Mean()
            mean.update({"loss": loss_fn(model(x), y), "seen": 1.0}, weight=len(x))
        """
        now = weights.of_result(value, self._group, for_many_batches=True)
        if weight is None and (tracker := training_group(self._group).tracker):
            weight = tracker.rows_of_copy()
        own = now.own if weight is None or now.filler else float(weights.checked(weight))
        _add(self._sums, {path: _weighted(each, own) for path, each in _flatten(value).items()})

    @no_compile
    def compute(self) -> Any:
        """Returns the mean over all ranks' updates.

        Collective. Further updates go on from the same sums.

        Returns:
            A float, a tensor or a dict of them, as the updates were. NaN where nothing has counted.

        Example:
            mean = dpl.Mean()
            mean.update(dpl.rank(), weight=3 if dpl.rank() == 0 else 1)
            assert mean.compute() == 0.25
        """
        own = {
            path: each._replace(terms=each.terms.cpu()) if isinstance(each.terms, Tensor) else each
            for path, each in self._sums.items()
        }
        scheduler, header = world.scheduler_of(self._group), Header("average", "Mean.compute")
        sums: dict[tuple[Hashable, ...], _Sum] = {}
        for theirs in builders.gather_values(scheduler, header, own):
            _add(sums, theirs)
        return nested({path: _mean(each) for path, each in sums.items()}) if sums else math.nan

    def reset(self) -> None:
        """Forgets this rank's updates.

        Not collective, but all ranks should call it.

        Example:
            mean = dpl.Mean()
            mean.update(5.0)
            mean.reset()
            mean.update(1.0)
            assert mean.compute() == 1
        """
        self._sums = {}


def _flatten(value: Any, path: tuple[Hashable, ...] = ()) -> dict[tuple[Hashable, ...], Any]:
    if not isinstance(value, Mapping):
        return {path: value}
    return {p: v for key, part in value.items() for p, v in _flatten(part, (*path, key)).items()}


def _weighted(value: Any, weight: float) -> _Sum:
    if not isinstance(value, Tensor):
        return _Sum(float(value) * weight if weight else 0.0, weight, None)
    inexact = value.is_floating_point() or value.is_complex()
    wide = value.detach().to(torch.promote_types(value.dtype, torch.float64))
    terms = wide * weight if weight else torch.zeros_like(wide)
    return _Sum(terms, weight, value.dtype if inexact else torch.get_default_dtype())


def _add(sums: dict[tuple[Hashable, ...], _Sum], more: dict[tuple[Hashable, ...], _Sum]) -> None:
    if sums and more and (() in sums) != (() in more):
        raise ValueError("a dpl.Mean takes dicts or single values, not both")
    sums.update({p: sums[p].plus(each, p) if p in sums else each for p, each in more.items()})


def _mean(total: _Sum) -> Value:
    mean = total.terms / (total.weight or math.nan)
    return mean.to(world.device(), total.dtype) if isinstance(mean, Tensor) else mean
