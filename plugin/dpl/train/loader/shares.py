"""Splits a sequence of indices or samples into whole batches, and each batch into shares."""

import heapq
import math
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from dpl.comm.builders import even_split
from dpl.train.balance.pace import Pace
from dpl.train.contents.checksum import checksum


class Share(NamedTuple):
    """One rank's part of a whole batch."""

    own: int  # samples; with none, the rank gets filler
    total: int
    drawn: int  # the items that the batch took from the sampler, batch sampler or stream
    checksum: int  # tells the batch from others
    # Only for a batch that is dealt out in microbatches:
    sizes: tuple[int, ...] | None = None  # of this rank's
    order: np.ndarray | None = None  # each sample's place in the batch, rank after rank
    lengths: np.ndarray | None = None  # of this rank's samples
    names: Sequence[Any] = ()  # their indices; for a stream, their places in the batch
    # For any batch:
    multiple_of: int = 1
    cost: float = 0  # of this rank's samples, as the split has reckoned it
    # Equal for batches that are divided alike, and 0 for even shares. It is -1 where no other batch
    # can be told to be alike, and None where the ranks' weights are unknown.
    proportions: int | None = 0

    @property
    def tokens(self) -> tuple[int, int]:
        """This rank's real tokens, and those with padding. Both are 0 without lengths."""
        if self.lengths is None or not self.own:
            return 0, 0
        return int(self.lengths.sum()), sum(padded_sizes(self.sizes or (), self.lengths))

    def fills(self, ranks: int) -> bool:
        """Says whether the batch is large enough that no rank gets filler."""
        return self.total > (ranks - 1) * self.multiple_of


class Dealt(NamedTuple):
    hands: list[np.ndarray]  # each rank's samples, as places in the batch
    sizes: list[int]  # of this rank's microbatches
    checksum: int  # of what decides that, beside the samples
    cost: float
    lengths: np.ndarray | None = None


class Cut(NamedTuple):
    """Says how one rank takes its shares. Pickled loaders name this class and `Share`."""

    rank: int
    size: int
    draw: int  # items for each whole batch
    drop_last: bool = False
    batched: bool = False  # the items are lists of indices
    split: bool = True  # otherwise all items are this rank's own
    # Deals a whole batch out in microbatches. Without it, a share is a run of the batch's samples.
    deal: Callable[[list[Any], "Cut"], Dealt] | None = None
    multiple_of: int = 1
    pace: Pace | None = None  # without it, all ranks are taken to be equally fast

    def count(self, items: int) -> int:
        """Returns how many batches that many items make."""
        return items // self.draw if self.drop_last else -(-items // self.draw)

    def draws(self, source: Iterable[Any], skip: int = 0) -> Iterator[list[Any]]:
        """Yields the items of each whole batch."""
        items = islice(source, skip, None)
        while len(drawn := list(islice(items, self.draw))) == self.draw:
            yield drawn
        if drawn and not self.drop_last:
            yield drawn

    def share(self, drawn: list[Any], indices: bool = True) -> tuple[Share, list[Any]]:
        """Returns this rank's share and its members. Filler is the start of the batch."""
        whole = list(chain.from_iterable(drawn)) if self.batched else drawn
        if self.deal is not None:
            return self._dealt(whole, len(drawn), indices)
        if not self.split:
            return Share(len(whole), len(whole), len(drawn), 0), whole
        counts = self._counts(drawn)
        begin, own = sum(counts[: self.rank]), counts[self.rank]
        identity = _identity(whole, indices) ^ (checksum_of_indices(counts) if self.pace else 0)
        share = Share(own, len(whole), len(drawn), identity, multiple_of=self.multiple_of, cost=own)
        share = share._replace(proportions=proportions_of(counts))
        return share, whole[begin : begin + own] or whole[: self.multiple_of]

    def _dealt(self, whole: list[Any], drawn: int, indices: bool) -> tuple[Share, list[Any]]:
        assert self.deal is not None
        cut = self if self.split else self._replace(rank=0, size=1)
        dealt = self.deal(whole, cut)
        own = dealt.hands[cut.rank].tolist()
        places = own or list(range(len(whole))[: self.multiple_of])
        members = [whole[place] for place in places]
        share = Share(
            len(own),
            len(whole),
            drawn,
            _identity(whole, indices) ^ dealt.checksum if self.split else 0,
            tuple(dealt.sizes) or (len(members),),
            np.concatenate(dealt.hands),
            dealt.lengths,
            members if indices else places,
            self.multiple_of,
            dealt.cost,
            proportions=-1,
        )
        return share, members

    def _counts(self, drawn: list[Any]) -> list[int]:
        if self.batched and self.draw == self.size > 1:
            return [len(batch) for batch in drawn] + [0] * (self.size - len(drawn))
        samples = sum(map(len, drawn)) if self.batched else len(drawn)
        return divide(samples, self.size, self.multiple_of, self.pace)


def proportions_of(counts: list[int]) -> int:
    if min(counts) == max(counts):
        return 0
    divisor = math.gcd(*counts)
    return 1 + checksum_of_indices([count // divisor for count in counts])


def padded_sizes(sizes: Sequence[int], lengths: np.ndarray | None) -> list[int]:
    """Returns each microbatch's padded tokens, or without lengths its samples."""
    if lengths is None or not len(lengths):
        return list(sizes)
    starts = accumulate(sizes, initial=0)
    return [size * max(int(lengths[start]), 1) for size, start in zip(sizes, starts, strict=False)]


def divide(samples: int, parts: int, multiple_of: int = 1, pace: Pace | None = None) -> list[int]:
    """Splits a number of samples, evenly or by speed. A remainder goes at the end."""
    units = -(-samples // multiple_of)
    if pace is None or units <= parts:
        counts = even_split(units, parts)
    else:
        counts = _by_speed(units, pace.speeds, [most / multiple_of for most in pace.most])
    if multiple_of > 1 and samples:
        counts = [count * multiple_of for count in counts]
        counts[min(units, parts) - 1] -= units * multiple_of - samples
    return counts


def _by_speed(units: int, speeds: Sequence[float], most: Sequence[float]) -> list[int]:
    """Gives each unit to the rank that would finish it first, among those that have room for it.

    Every rank gets at least one, since its speed could not be measured otherwise.
    """

    def next_unit(rank: int) -> tuple[float, float, int]:
        count = counts[rank] + 1
        return max(count / most[rank], 1), count / speeds[rank], rank

    seconds = (units - len(speeds)) / math.fsum(speeds)  # no split is over sooner than this
    counts = [
        max(int(min(seconds * speed, room)), 1) for speed, room in zip(speeds, most, strict=True)
    ]
    heap = sorted(map(next_unit, range(len(counts))))
    for _ in range(units - sum(counts)):
        counts[rank := heap[0][-1]] += 1
        heapq.heapreplace(heap, next_unit(rank))
    return counts


def _identity(whole: list[Any], indices: bool) -> int:
    return checksum_of_indices(whole) if indices else checksum(whole[0])


def shuffled(length: int, seed: int) -> Iterator[int]:
    order = torch.randperm(length, generator=torch.Generator().manual_seed(seed), device="cpu")
    return chain.from_iterable(part.tolist() for part in order.split(1 << 16))


def checksum_of_indices(indices: list[Any]) -> int:
    try:
        return zlib.crc32(array("q", indices))
    except (TypeError, OverflowError):
        return checksum(indices)
