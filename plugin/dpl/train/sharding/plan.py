"""Plans which rank updates what. It is pure, so that all ranks work out the same."""

import heapq
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from dpl.comm.backends.base import Range, ranges_of
from dpl.comm.builders import even_split


class ElementRange(NamedTuple):
    """Elements `begin` to `end`, in memory order, of one tensor in a list."""

    tensor: int
    begin: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.begin


def even_ranges(lengths: Sequence[int], ranks: int) -> list[Range]:
    """Returns each rank's range of the tensors laid end to end."""
    return ranges_of(even_split(sum(lengths), ranks))


def ranges_within(lengths: Sequence[int], owned: Range) -> list[ElementRange]:
    low, high = owned
    return [
        ElementRange(tensor, max(low, begin) - begin, min(high, end) - begin)
        for tensor, (begin, end) in enumerate(ranges_of(lengths))
        if max(low, begin) < min(high, end)
    ]


def blocks(
    lengths: Sequence[int], ranks: int, least: int, unit: int
) -> tuple[list[ElementRange], list[ElementRange]]:
    """Divides the tensors into blocks that split evenly where they lie, and the rest.

    Each tensor of `least` elements or more gives one block, with whole `unit`s for each rank.
    """
    even, rest = [], []
    for tensor, length in enumerate(lengths):
        end = length - length % (ranks * unit) if length >= least else 0
        even += [ElementRange(tensor, 0, end)] if end else []
        rest += [ElementRange(tensor, end, length)] if end < length else []
    return even, rest


def split_at_rank(spans: Sequence[ElementRange], rank: int, ranks: int) -> list[list[ElementRange]]:
    """Returns what lies before the rank's part of the spans, that part, and what lies after it.

    The spans are laid end to end, and padded to split evenly.
    """
    lengths = [span.length for span in spans]
    each = -(-sum(lengths) // ranks)
    return [
        [
            ElementRange(spans[index].tensor, spans[index].begin + begin, spans[index].begin + end)
            for index, begin, end in ranges_within(lengths, (first * each, last * each))
        ]
        for first, last in pairwise((0, rank, rank + 1, ranks))
    ]


def assign_owners(costs: Sequence[int], loads: list[int]) -> list[int]:
    """Gives each whole tensor, costliest first, to the least loaded rank. Adds to `loads`."""
    owners = [0] * len(costs)
    heap = sorted((load, rank) for rank, load in enumerate(loads))
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = rank = heap[0][1]
        loads[rank] += costs[index]
        heapq.heapreplace(heap, (loads[rank], rank))
    return owners


def clusters(extents: Sequence[Range]) -> dict[int, int]:
    """Finds the ranges that overlap others. Maps the index of each to the lowest of its cluster."""
    found: list[list[int]] = []
    reach = 0
    for (begin, end), index in sorted((e, i) for i, e in enumerate(extents) if e[0] < e[1]):
        if begin >= reach:
            found.append([])
        found[-1].append(index)
        reach = max(reach, end)
    return {index: min(members) for members in found if len(members) > 1 for index in members}
