"""Describes a tensor that still lies in the checkpoint file, and the parts of one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dpl.train.replicas.inventory import is_plain


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A strided view of the file's bytes. Two are equal if they have the same elements."""

    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool = field(default=False, compare=False)
    requires_grad: bool = field(default=False, compare=False)
    attributes: dict[str, Any] | None = field(default=None, compare=False)
    on_gpu: bool = field(default=False, compare=False)  # when it was saved

    @classmethod
    def of(cls, tensor: Tensor, offset: int, on_gpu: bool = False) -> "StoredTensor":
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        is_parameter = isinstance(tensor, nn.Parameter)
        attributes = vars(tensor) or None
        return cls(offset, *layout, is_parameter, tensor.requires_grad, attributes, on_gpu)

    def as_saved(self, values: Tensor) -> Tensor:
        """Returns the values as the kind of tensor that was saved."""
        tensor = nn.Parameter(values, False) if self.is_parameter else values.detach()
        vars(tensor).update(self.attributes or {})
        return tensor.requires_grad_(self.requires_grad)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def extent(self) -> "StoredTensor":
        """Returns the run of the file from its first element to its last."""
        steps = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return StoredTensor(self.offset, (steps + 1 if self.numel() else 0,), (1,), self.dtype)

    def narrow(self, dim: int, start: int, length: int) -> "StoredTensor":
        offset = self.offset + start * self.strides[dim] * self.dtype.itemsize
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return StoredTensor(offset, shape, self.strides, self.dtype)

    def permute(self, dims: Sequence[int]) -> "StoredTensor":
        shape, strides = (tuple(each[dim] for dim in dims) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


Source = TypeVar("Source", StoredTensor, Tensor)


def has_shape_of(saved: Any, tensor: Tensor) -> bool:
    """Says whether a value from the file can be copied into the tensor, piece by piece."""
    is_dense = isinstance(saved, StoredTensor) or (isinstance(saved, Tensor) and is_plain(saved))
    return is_dense and not nn.parameter.is_lazy(tensor) and tuple(saved.shape) == tensor.shape


def pieces(
    source: StoredTensor, target: Tensor, limit: int
) -> Iterator[tuple[StoredTensor, Tensor]]:
    """Halves both alike, until each piece holds and spans at most `limit` bytes."""
    if max(source.nbytes, source.extent().nbytes) <= limit:
        yield source, target
        return
    dim = max((d for d, n in enumerate(source.shape) if n > 1), key=source.strides.__getitem__)
    half = source.shape[dim] // 2
    for part in (dim, 0, half), (dim, half, source.shape[dim] - half):
        yield from pieces(source.narrow(*part), target.narrow(*part), limit)


def boxes(source: StoredTensor, begin: int, end: int, dim: int = 0) -> Iterator[StoredTensor]:
    """Yields the views that hold elements `begin` to `end`, counted in row-major order."""
    if end - begin == source.numel():
        yield source
        return
    row = math.prod(source.shape[dim + 1 :])
    while begin < end:
        index, skipped = divmod(begin, row)
        if not skipped and (rows := (end - begin) // row):
            yield source.narrow(dim, index, rows)
            begin += rows * row
        else:
            count = min(row - skipped, end - begin)
            yield from boxes(source.narrow(dim, index, 1), skipped, skipped + count, dim + 1)
            begin += count
