"""Reads a strided view of a file's bytes into a tensor, with no copy of more than a few MiB."""

import errno
import math
from collections.abc import Iterator, Sequence
from io import FileIO
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from dpl.train.checkpoint.chunks import Shape
from dpl.train.transfer import buffers


class Region(NamedTuple):
    offset: int  # in bytes
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The bytes from its first element to its last."""
        steps = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (steps + 1) * self.dtype.itemsize

    def box(self, offsets: Sequence[int], sizes: Sequence[int]) -> "Region":
        skipped = sum(map(mul, offsets, self.strides)) * self.dtype.itemsize
        return Region(self.offset + skipped, tuple(sizes), self.strides, self.dtype)


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1]


def pieces(region: Region, target: Tensor) -> Iterator[tuple[Region, Tensor]]:
    """Halves both alike, until each piece holds and spans at most a buffer."""
    if max(region.nbytes, region.span) <= buffers.BUFFER_BYTES:
        yield region, target
        return
    dim = max((d for d, n in enumerate(region.shape) if n > 1), key=region.strides.__getitem__)
    offsets = [0] * len(region.shape)
    for half in target.chunk(2, dim):
        yield from pieces(region.box(offsets, half.shape), half)
        offsets[dim] += half.shape[dim]


def read(file: FileIO, region: Region, target: Tensor) -> None:
    dims = zip(region.shape, region.strides, target.stride(), strict=True)
    is_alike = all(length == 1 or saved == wanted for length, saved, wanted in dims)
    if is_alike and target.is_cpu and target.dtype == region.dtype and region.span == region.nbytes:
        _read_bytes(file, region.offset, target.as_strided((target.numel(),), (1,)))
        return
    for piece, part in pieces(region, target):
        _read_bytes(file, piece.offset, run := buffers.new_buffer(piece.span))
        part.copy_(run.view(piece.dtype).as_strided(piece.shape, piece.strides))


def _read_bytes(file: FileIO, offset: int, out: Tensor) -> None:
    rest = out.view(torch.uint8).numpy().data
    file.seek(offset)
    while rest:
        if not (count := file.readinto(rest)):
            raise OSError(errno.EIO, "the checkpoint has shrunk while loading", str(file.name))
        rest = rest[count:]
