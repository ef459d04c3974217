"""Applies plan.py to one loader's batches, under the limits that were given or have been found.

How a batch is dealt out must be the same on all ranks. How a rank cuts its share is its own affair,
so a limit that it finds needs no agreement.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from dpl.train.balance.pace import Pace
from dpl.train.loader.shares import Cut, Dealt, Share, checksum_of_indices, divide, padded_sizes
from dpl.train.microbatches import plan


class Planner:
    """The `Cut.deal` of a loader. It pickles, since a stream's batches are dealt in workers."""

    found_limit = math.inf  # the largest of `padded_sizes` that this rank still tries
    has_announced_limit = False
    learns_pass_cost = False

    def __init__(
        self,
        lengths: plan.Integers | Callable[[Any], int] | None,
        limits: plan.Limits,
        learns_pass_cost: bool,
    ) -> None:
        self._lengths, self._limits, self.learns_pass_cost = lengths, limits, learns_pass_cost

    def __call__(self, whole: list[Any], cut: Cut) -> Dealt:
        pace = cut.pace or Pace((1.0,) * cut.size, (math.inf,) * cut.size)
        most = self.found_limit
        if not (self._limits.samples or self._limits.tokens):  # the script has not said what fits
            most = min(most, pace.most[cut.rank])
        if self._lengths is None:
            # Memory bounds a rank's microbatches, and not its share.
            unbounded = cut.pace and pace._replace(most=(math.inf,) * cut.size)
            counts = divide(len(whole), cut.size, cut.multiple_of, unbounded)
            hands, own = np.split(np.arange(len(whole)), np.cumsum(counts[:-1])), counts[cut.rank]
            checksum = checksum_of_indices(counts) if cut.pace else 0
            return Dealt(hands, self.sizes(own, None, most), checksum, own)
        if self.learns_pass_cost and pace.pass_cost is not None:
            self._limits = self._limits._replace(pass_cost=pace.pass_cost)
        lengths, limits = self._lengths_of(whole), self._limits
        hands = plan.deal(lengths, pace.speeds, limits)
        # Ranks with other lengths, limits or speeds would deal the batch differently.
        checksum = zlib.crc32(lengths.data, zlib.crc32(repr((limits, pace.speeds)).encode()))
        lengths = lengths[hands[cut.rank]]
        sizes = plan.cut(lengths, limits)
        cost = plan.cost_of_cut(lengths, sizes, limits.pass_cost)
        if most < math.inf and max(padded_sizes(sizes, lengths), default=0) > most:
            sizes = self.sizes(len(lengths), lengths, most)
        return Dealt(hands, sizes, checksum, cost, lengths)

    def sizes(self, samples: int, lengths: plan.Integers | None, most: float) -> list[int]:
        """Cuts a share into microbatches whose padded sizes are at most `most`, if they can be."""
        limits = self._limits
        if not samples:
            return []
        if lengths is not None:
            tokens = min(most, limits.tokens or samples * max(int(lengths[0]), 1))
            return plan.cut(lengths, limits._replace(tokens=int(tokens)))
        units = -(-samples // limits.multiple_of)
        room = min(min(most, limits.samples or math.inf) / limits.multiple_of, units)
        return divide(samples, -(-units // max(int(room), 1)), limits.multiple_of)

    def cut_again(self, share: Share) -> Share:
        """Returns the share under the limit found, which may be newer than its plan."""
        sizes = share.sizes or ()
        if max(padded_sizes(sizes, share.lengths)) <= self.found_limit or not share.own:
            return share
        return share._replace(sizes=tuple(self.sizes(share.own, share.lengths, self.found_limit)))

    def _lengths_of(self, whole: list[Any]) -> plan.Integers:
        if callable(self._lengths):
            lengths = as_lengths([self._lengths(sample) for sample in whole])
            check_fit(lengths, self._limits, None)
        else:
            lengths = cast(plan.Integers, self._lengths)[np.array(whole, dtype=np.int64)]
            check_fit(lengths, self._limits, whole)
        return lengths


def as_lengths(lengths: Any) -> plan.Integers:
    table = np.asarray(lengths)
    is_numeric = table.ndim == 1 and table.dtype.kind in "iuf"
    if not is_numeric or not ((table >= 0) & (table < 1 << 40) & (table == table.round())).all():
        raise ValueError("lengths must be a whole number, 0 or more, for each sample")
    return table.astype(np.int64)


def check_fit(lengths: plan.Integers, limits: plan.Limits, names: Sequence[Any] | None) -> None:
    if limits.tokens is not None and lengths.max(initial=0) * limits.multiple_of > limits.tokens:
        longest = int(lengths.argmax())
        sample = "a sample" if names is None else f"sample {names[longest]}"
        beside = f" with multiple_of={limits.multiple_of}" * (limits.multiple_of > 1)
        raise ValueError(
            f"{sample} has length {lengths[longest]}, so no microbatch of max_tokens="
            f"{limits.tokens} can hold it{beside}. Shorten such samples, or raise max_tokens"
        )
