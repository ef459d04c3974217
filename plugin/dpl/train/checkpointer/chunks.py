"""Describes the parts of a tensor that a rank holds, as the boxes that torch's format stores."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dpl import _torch
from dpl.train import dtensors
from dpl.train.replicas.inventory import is_plain

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    offsets: Shape
    values: Tensor


class Chunked(NamedTuple):
    shape: Shape  # of the whole tensor
    chunks: list[Chunk]


def can_chunk(value: Any) -> bool:
    """Other tensors, such as sparse ones, are stored whole, as plain values are."""
    if isinstance(value, Tensor):
        return dtensors.is_dtensor(value) or is_plain(value)
    return isinstance(value, Chunked)


def of(value: Tensor | Chunked) -> Chunked:
    """The chunks lie in the tensor's own memory."""
    if isinstance(value, Chunked):
        return value
    offsets = _torch.shard_offsets(value) if dtensors.is_dtensor(value) else (0,) * value.ndim
    values = dtensors.shard_of(value).detach()
    is_left_empty = value.numel() and not values.numel()
    return Chunked(tuple(value.shape), [] if is_left_empty else [Chunk(offsets, values)])


def of_range(like: Tensor, begin: int, values: Tensor) -> list[Chunk]:
    """Views a flat run of a dense tensor's elements, in memory order from `begin`, as chunks."""
    order = sorted(range(like.ndim), key=lambda dim: -like.stride()[dim])
    back = [order.index(dim) for dim in range(like.ndim)]
    found = list(boxes([like.shape[dim] for dim in order], begin, begin + len(values)))
    runs = values.split([math.prod(sizes) for _, sizes in found])
    return [
        Chunk(tuple(offsets[place] for place in back), run.view(sizes).permute(back))
        for (offsets, sizes), run in zip(found, runs, strict=True)
    ]


def boxes(shape: Sequence[int], begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Covers a range of row-major positions, in order: yields each box's offsets and sizes."""
    if not shape:
        yield from [((), ())] * (end - begin)
        return
    row = math.prod(shape[1:])
    while begin < end:
        index, inside = divmod(begin, row)
        if not inside and (rows := (end - begin) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            begin += rows * row
        else:
            length = min(row - inside, end - begin)
            for offsets, sizes in boxes(shape[1:], inside, inside + length):
                yield (index, *offsets), (1, *sizes)
            begin += length
