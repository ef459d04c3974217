"""Splits a sequence of indices or samples into whole batches, and each batch into shares."""

import math
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from dpl.comm.builders import even_split


class Share(NamedTuple):
    """One rank's part of a whole batch."""

    own: int  # samples; with none, the rank gets filler
    total: int
    drawn: int  # the items that the batch took from the sampler, batch sampler or stream
    checksum: int  # tells the batch from others
    # Only for a batch that is dealt out in microbatches:
    sizes: tuple[int, ...] | None = None  # of this rank's
    order: np.ndarray | None = None  # each sample's place in the batch, rank after rank


class Dealt(NamedTuple):
    hands: list[np.ndarray]  # each rank's samples, as places in the batch
    sizes: list[int]  # of this rank's microbatches
    checksum: int  # of what decides that, beside the samples


class Cut(NamedTuple):
    """Says how one rank takes its shares. Pickled loaders name this class and `Share`."""

    rank: int
    size: int
    draw: int  # items for each whole batch
    drop_last: bool = False
    batched: bool = False  # the items are lists of indices
    split: bool = True  # otherwise all items are this rank's own
    # Takes a whole batch, a rank and the number of ranks. Without it, shares are even.
    deal: Callable[[list[Any], int, int], Dealt] | None = None

    @property
    def fewest_items(self) -> int:
        """In a whole batch."""
        return self.draw if self.drop_last else 1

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
        """Returns this rank's share and its members. Filler is the batch's first member."""
        whole = list(chain.from_iterable(drawn)) if self.batched else drawn
        if self.deal is not None:
            return self._dealt(whole, len(drawn), indices)
        if not self.split:
            return Share(len(whole), len(whole), len(drawn), 0), whole
        counts = self._counts(drawn)
        begin, own = sum(counts[: self.rank]), counts[self.rank]
        share = Share(own, len(whole), len(drawn), _identity(whole, indices))
        return share, whole[begin : begin + own] or whole[:1]

    def _dealt(self, whole: list[Any], drawn: int, indices: bool) -> tuple[Share, list[Any]]:
        assert self.deal is not None
        rank, ranks = (self.rank, self.size) if self.split else (0, 1)
        hands, sizes, planned = self.deal(whole, rank, ranks)
        own, order = [whole[place] for place in hands[rank]], np.concatenate(hands)
        identity = _identity(whole, indices) ^ planned if self.split else 0
        share = Share(len(own), len(whole), drawn, identity, tuple(sizes) or (1,), order)
        return share, own or whole[:1]

    def proportions(self, drawn: list[Any]) -> int:
        """Returns a number that is equal for batches that are divided alike, and 0 for evenly.

        It is -1 where no other batch can be told to be alike.
        """
        if self.deal is not None:  # which divides each batch in a way of its own
            return -1
        counts = self._counts(drawn)
        if min(counts) == max(counts):
            return 0
        divisor = math.gcd(*counts)
        return 1 + checksum_of_indices([count // divisor for count in counts])

    def _counts(self, drawn: list[Any]) -> list[int]:
        if self.batched and self.draw > 1:
            return [len(batch) for batch in drawn] + [0] * (self.size - len(drawn))
        return even_split(sum(map(len, drawn)) if self.batched else len(drawn), self.size)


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


def checksum(value: Any, start: int = 0) -> int:
    """Hashes a sample alike in all processes. Values of unknown types are passed over."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout == torch.strided and not value.is_quantized:
            values = value.detach().resolve_conj().resolve_neg().flatten()
            packed = values.clone(memory_format=torch.contiguous_format)
            return zlib.crc32(packed.view(torch.uint8).numpy().data, start)
    elif isinstance(value, np.ndarray):
        return checksum(value.tolist() if value.dtype.hasobject else value.tobytes(), start)
    elif isinstance(value, bytes | bytearray):
        return zlib.crc32(value, start)
    elif isinstance(value, str | Number):
        return zlib.crc32(ascii(value).encode(), start)
    elif isinstance(value, Mapping):
        # A sum, since the order of the keys may differ between processes.
        return (start + sum(map(checksum, value.items()))) & 0xFFFFFFFF
    elif isinstance(value, Sequence):
        for part in value:
            start = checksum(part, start)
    return start
