"""What the backends between hosts, MPI and Gloo, have in common."""

import ctypes
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dpl.comm import _native, kernels
from dpl.comm.backends.base import HALVES, HostBackend, Range, Reduction, Waiter, ranges_of

T = TypeVar("T")
Allreduce = Callable[[Any, Sequence[Tensor], Reduction], None]

# Bounds the scratch memory, ours and the library's, and keeps counts within a C int.
WINDOW_BYTES = 8 << 20
# One all-reduce leaves the link idle during its handshakes and sums. Several at once fill it.
PIECE_BYTES = 1 << 20
_LEAST_PIECE_BYTES = 64 << 10
_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")


class Window(NamedTuple):
    address: int
    length: int
    owner: Tensor  # whose memory it lies in


def cut(begin: int, end: int, step: int = WINDOW_BYTES) -> Iterator[Range]:
    return ((at, min(end, at + step)) for at in range(begin, end, step))


def windows(tensors: Sequence[Tensor]) -> Iterator[Window]:
    """Yields the bytes: a tensor's own memory, or small ones packed."""
    addresses, lengths = kernels.stream(tensors)
    starts = list(accumulate(lengths, initial=0))
    for begin, end in cut(0, starts[-1]):
        index = bisect_right(starts, begin) - 1
        if end <= starts[index + 1]:
            yield Window(addresses[index] - starts[index] + begin, end - begin, tensors[index])
        else:
            scratch = torch.empty(end - begin, dtype=torch.uint8, device="cpu")
            _native.pack(addresses, lengths, begin, end, scratch.data_ptr())
            yield Window(scratch.data_ptr(), end - begin, scratch)
            _native.unpack(addresses, lengths, begin, end, scratch.data_ptr())


def widening_halves(allreduce: Allreduce) -> Allreduce:
    """Makes an all-reduce of several hops round half precision only once, at the end."""

    @wraps(allreduce)
    def widened(backend: Any, tensors: Sequence[Tensor], how: Reduction) -> None:
        if not how.widens(tensors[0].dtype):
            return allreduce(backend, tensors, how)
        wide = [tensor.detach().float() for tensor in tensors]
        allreduce(backend, wide, how)
        for tensor, result in zip(tensors, wide, strict=True):
            tensor.data.copy_(result)

    return widened


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.data.view(-1).view(torch.uint8) if tensor.numel() else _NO_BYTES


def _weigh(code: int, address: int, length: int, weight: float) -> None:
    if weight == 0:
        ctypes.memset(address, 0, length)
    elif weight != 1:
        _native.scale(code, [address], [length], weight, 1)


def _fold(own: Tensor, others: Tensor, out: Tensor, dtype: torch.dtype, how: Reduction) -> None:
    """Reduces bytes into `out`. The rows of `others` are weighted already."""
    widen = dtype in HALVES and how.op in ("sum", "prod")
    total = own.view(dtype).float() if widen else out.copy_(own)
    code, op = kernels.TYPE_CODES[torch.float32 if widen else dtype], kernels.OP_CODES[how.op]
    _weigh(code, total.data_ptr(), total.nbytes, how.weight)
    for row in others:
        part = row.view(dtype).float() if widen else row
        _native.combine(code, op, part.data_ptr(), total.data_ptr(), part.nbytes)
    if how.divisor != 1:
        _native.scale(code, [total.data_ptr()], [total.nbytes], 1, how.divisor)
    if widen:
        out.view(dtype).copy_(total)


class NetworkBackend(HostBackend):
    """Moves a list of tensors window by window, so that weighting finds the bytes in cache."""

    overlaps = True

    @abstractmethod
    def gather_objects(self, value: T) -> list[T]:
        """Returns every rank's value, while the ranks set a group up."""

    @abstractmethod
    def split(self, parts: Sequence[Sequence[int]]) -> "NetworkBackend | None":
        """Returns the backend of the part that this rank is in, if any. All ranks call it."""

    @abstractmethod
    def _reduce_window(self, window: Window, dtype: torch.dtype, op: str) -> None: ...

    @abstractmethod
    def _broadcast_window(self, window: Window, root: int) -> None: ...

    @abstractmethod
    def _gather_window(self, window: Window, owned: Sequence[Range]) -> None: ...

    @widening_halves
    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> None:
        dtype = tensors[0].dtype
        code = kernels.TYPE_CODES[dtype]
        for window in windows(tensors):
            address, length, _ = window
            _weigh(code, address, length, how.weight)
            self._reduce_window(window, dtype, how.op)
            if how.divisor != 1:
                _native.scale(code, [address], [length], 1, how.divisor)

    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        """Each rank sends each other one that rank's part, piece by piece, and reduces its own."""
        code, values = kernels.TYPE_CODES[source.dtype], _bytes_of(source)
        step = max(WINDOW_BYTES // self.size, _LEAST_PIECE_BYTES) // 16 * 16
        for at, _ in cut(0, max(end - begin for begin, end in owned), step):
            pieces = [values[begin:end][at : at + step] for begin, end in owned]
            own, pieces[self.rank] = pieces[self.rank], values[:0]
            # Gloo wants the pieces end to end, and a lone one is so already.
            filled = [piece for piece in pieces if len(piece)]
            sent = filled[0] if len(filled) == 1 and how.weight == 1 else torch.cat(pieces)
            _weigh(code, sent.data_ptr(), len(sent), how.weight)
            lengths = [len(own) * (rank != self.rank) for rank in range(self.size)]
            received = own.new_empty(self.size - 1, len(own))
            self.alltoall(sent, ranges_of(list(map(len, pieces))), received, ranges_of(lengths))
            if len(own):
                _fold(own, received, _bytes_of(out)[at : at + step], source.dtype, how)

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        for window in windows(tensors):
            self._broadcast_window(window, root)

    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        for (low, high), window in zip(cut(0, owned[-1][1]), windows(tensors), strict=True):
            within = [
                (min(max(begin, low), high) - low, min(max(end, low), high) - low)
                for begin, end in owned
            ]
            self._gather_window(window, within)


class Network(ABC):
    """Connects groups from one init() to its shutdown(), so that no message outlasts those."""

    @abstractmethod
    def connect(self, ranks: tuple[int, ...], tag: int, waiter: Waiter) -> NetworkBackend:
        """Builds a group's backend, the world's first. Groups that share a rank differ in `tag`.

        Only the members take part, and all have come when it returns.
        """

    @abstractmethod
    def forget(self, tag: int) -> None:
        """Frees what is left of a group that all its members have closed."""

    @abstractmethod
    def close(self) -> None: ...
