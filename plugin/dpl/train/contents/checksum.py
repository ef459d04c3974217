"""Hashes a sample alike in all processes."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpl.train.contents.walk import DEPTH, PLAIN, parts_of


def checksum(value: Any, start: int = 0, depth: int = 2 * DEPTH) -> int:
    """Passes over what it cannot read, such as a tensor on a GPU."""
    if isinstance(value, Tensor):
        return _of_tensor(value, start)
    if isinstance(value, np.ndarray):
        return checksum(value.tolist() if value.dtype.hasobject else value.tobytes(), start, depth)
    if isinstance(value, PLAIN):
        is_binary = isinstance(value, bytes | bytearray)
        return zlib.crc32(value if is_binary else ascii(value).encode(), start)  # type: ignore[arg-type]
    parts = parts_of(value) if depth else None
    if isinstance(value, Sequence):
        for _, part in parts or ():
            start = checksum(part, start, depth - 1)
        return start
    # A sum, since the order of the keys may differ between processes.
    inside = (checksum(part, checksum(key), depth // 2) for key, part in parts or ())
    return (start + sum(inside)) & 0xFFFFFFFF


def _of_tensor(tensor: Tensor, start: int) -> int:
    if not tensor.is_cpu or tensor.is_quantized or tensor.is_mkldnn:
        return start
    if tensor.is_nested:
        return checksum(tensor.unbind(), start)
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return checksum([sparse.indices(), sparse.values()], start)
    values = tensor.detach().resolve_conj().resolve_neg().flatten()
    packed = values.clone(memory_format=torch.contiguous_format)
    return zlib.crc32(packed.view(torch.uint8).numpy().data, start)
