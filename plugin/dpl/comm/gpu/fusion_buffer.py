"""Presents a list of GPU tensors as a few flat ones, since each transfer has a fixed cost."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.backends.base import Range
from dpl.comm.tensors import flat as elements_of

PACKED_BYTES = 32 << 20
# Bounds the scratch memory, and keeps counts within a C int, which some CuPy calls take.
LONGEST_BYTES = 256 << 20


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a dense tensor's own memory, read as `dtype`."""
    is_ready = tensor.dim() == 1 and tensor.stride(0) == 1
    elements = tensor.data if is_ready else elements_of(tensor)
    return elements if elements.dtype == dtype else elements.view(dtype)


def windows(
    tensors: Sequence[Tensor], dtype: torch.dtype, written: bool = True
) -> Iterator[Tensor]:
    """Yields a tensor's own memory, or a packed copy of several that is written back afterwards."""
    if len(tensors) == 1 and 0 < tensors[0].nbytes <= LONGEST_BYTES:
        yield flat(tensors[0], dtype)
        return
    for parts in _runs(tensors, dtype):
        if len(parts) == 1:
            yield parts[0]
            continue
        packed = torch.cat(parts)
        yield packed
        if written:
            _torch.foreach_copy_(parts, packed.split([len(part) for part in parts]))


def shared_windows(
    tensors: Sequence[Tensor], owned: Sequence[Range]
) -> Iterator[tuple[Tensor, list[Range]]]:
    """Yields windows of bytes, each with the range in it that every rank owns."""
    start = 0
    for window in windows(tensors, torch.uint8):
        ends = (min(max(offset - start, 0), len(window)) for span in owned for offset in span)
        yield window, list(zip(ends, ends, strict=True))
        start += len(window)


def _runs(tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[list[Tensor]]:
    run: list[Tensor] = []
    filled = 0
    for tensor in filter(Tensor.numel, tensors):
        whole = flat(tensor, dtype)
        is_long = whole.nbytes > LONGEST_BYTES
        for part in whole.split(LONGEST_BYTES // dtype.itemsize) if is_long else [whole]:
            if run and filled + part.nbytes > PACKED_BYTES:
                yield run
                run, filled = [], 0
            run.append(part)
            filled += part.nbytes
    if run:
        yield run
