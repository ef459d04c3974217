"""Which rank updates what. Pure, so that all ranks work out the same."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from dpl.comm.backend import Range, ranges_of
from dpl.comm.operations import even_split


class Cut(NamedTuple):
    """Elements `begin` to `end`, in memory order, of one tensor in a list."""

    tensor: int
    begin: int
    end: int


def even_ranges(lengths: Sequence[int], ranks: int) -> list[Range]:
    """Each rank's range of the tensors laid end to end."""
    return ranges_of(even_split(sum(lengths), ranks))


def cuts_within(lengths: Sequence[int], owned: Range) -> list[Cut]:
    low, high = owned
    return [
        Cut(tensor, max(low, begin) - begin, min(high, end) - begin)
        for tensor, (begin, end) in enumerate(ranges_of(lengths))
        if max(low, begin) < min(high, end)
    ]


def deal(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """An owner for each whole tensor: the largest goes to the least loaded. Adds to `loads`."""
    owners = [0] * len(sizes)
    heap = sorted((load, rank) for rank, load in enumerate(loads))
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = rank = heap[0][1]
        loads[rank] += sizes[index]
        heapq.heapreplace(heap, (loads[rank], rank))
    return owners
