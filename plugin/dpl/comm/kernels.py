"""csrc's arithmetic on CPU tensors. Results do not depend on the processor or the thread count.

Every tensor given here must be dense: its elements fill one run of memory, in any order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import _native

# Numbered as in csrc/kernels.h.
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
TYPE_CODES = {dtype: code for code, dtype in enumerate(FLOATS + _SIGNED + _UNSIGNED)}
OP_CODES = {"sum": 0, "min": 1, "max": 2, "prod": 3}

# Sums, norms and scaling treat a complex number as two real ones.
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
TYPE_CODES |= {dtype: TYPE_CODES[dtype.to_real()] for dtype in COMPLEX}
TYPE_CODES[torch.bool] = TYPE_CODES[torch.uint8]

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

if _torch.dlpack_exchange_table is not None:
    _native.use_exchange_table(_torch.dlpack_exchange_table)


def stream(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    """Returns the addresses and byte lengths by which csrc reads `tensors` as one run of bytes."""
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        for tensor in tensors:
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise _without_memory(f"a {type(tensor).__name__}")
    quick = _native.stream_of(list(tensors))
    addresses, lengths = quick or ([t.data_ptr() for t in tensors], [t.nbytes for t in tensors])
    if 0 in addresses and any(n and not at for at, n in zip(addresses, lengths, strict=True)):
        raise _without_memory("a tensor with no storage")
    return addresses, lengths


def _without_memory(what: str) -> TypeError:
    return TypeError(f"dpl needs plain memory, which {what} does not expose")


def squared_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Returns each tensor's sum of squares, taken in float64 in a fixed order. One dtype only."""
    return _native.squared_norms(TYPE_CODES[tensors[0].dtype], *stream(tensors))


def scale(tensors: Sequence[Tensor], factor: float) -> None:
    """Multiplies tensors of one dtype in place."""
    _native.scale(TYPE_CODES[tensors[0].dtype], *stream(tensors), factor, 1)


def pack(addresses: list[int], lengths: list[int], flat: Tensor) -> None:
    """Copies runs of bytes end to end into `flat`, which they must fill."""
    _native.pack(addresses, lengths, 0, flat.nbytes, flat.data_ptr())


def unpack(flat: Tensor, addresses: list[int], lengths: list[int]) -> None:
    _native.unpack(addresses, lengths, 0, flat.nbytes, flat.data_ptr())


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Returns a 64-bit checksum of each tensor's bytes."""
    return _native.checksums(*stream(tensors))


def mark_rows(matrix: Tensor) -> Tensor:
    """Returns a byte for each row of a contiguous matrix: 1 if any of its bits is set, else 0."""
    rows, columns = matrix.shape
    marks = matrix.new_empty(rows, dtype=torch.uint8)
    _native.mark_rows(matrix.data_ptr(), rows, columns * matrix.itemsize, marks.data_ptr())
    return marks
