"""The one interface behind which shared memory, MPI, Gloo and NCCL move data.

The engine calls a backend from one thread at a time, with the same calls in the same order on all
ranks. Ranks count within the group. Tensors are dense and are read in memory order, so a list of
them is one stream of bytes; how it is cut into tensors is the same on all ranks.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from dpl.comm.events import Mark
    from dpl.comm.gpu.reservation import Reservation

Range = tuple[int, int]
HALVES = torch.float16, torch.bfloat16


class Reduction(NamedTuple):
    """How to reduce: (weight_0 * x_0 `op` weight_1 * x_1 ...) / divisor. Only sums are weighted."""

    op: str = "sum"  # sum, min, max or prod
    weight: float = 1.0  # this rank's; at 0 its values are left out, so they may be NaN
    divisor: float = 1.0
    norm: bool = False  # return the result's squared norm, if that costs no further pass
    narrow: bool = False  # half precision may be rounded on the way, rather than sent as float32

    def widens(self, dtype: torch.dtype) -> bool:
        """Must the values travel as float32, so that they are not rounded at every hop?"""
        return dtype in HALVES and not self.narrow and self.op in ("sum", "prod")


class Waiter(Protocol):
    """What a backend needs from the engine while it waits for other ranks."""

    @property
    def broken(self) -> BaseException | None:
        """Set once this rank has left its group without the others."""

    @property
    def urgent(self) -> bool:
        """Is the script blocked? If not, waiting must leave the processor to it."""

    def check(self) -> None:
        """Raises if the wait must end. To be called every few hundredths of a second."""


def ranges_of(lengths: Sequence[int]) -> list[Range]:
    return list(pairwise(accumulate(lengths, initial=0)))


class Backend(ABC):
    rank: int
    size: int
    overlaps: bool  # does a transfer leave the processor free for backward?
    can_reserve = False

    @abstractmethod
    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> float | None:
        """Reduces tensors of one dtype in place. All ranks get the same bits."""

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None: ...

    @abstractmethod
    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        """Fills in each rank's range of bytes from that rank. The ranges lie end to end."""

    @abstractmethod
    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        """Sends one range of bytes to each rank, and receives one from each."""

    def allgather_each(self, tensors: Sequence[Tensor]) -> None:
        """Fills in each tensor, of which every rank owns an equal part, from the owners."""
        for tensor in tensors:
            self.allgather([tensor], ranges_of([tensor.nbytes // self.size] * self.size))

    @abstractmethod
    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        """Writes the reduction of this rank's range of bytes to `out`, and keeps `source`."""

    def reserve(self, tensors: list[Tensor], allocated: "Mark", site: str) -> "Reservation":
        """Agrees to sum these flat tensors later, one by one. Only where `can_reserve`."""
        raise NotImplementedError

    def end_reservation(self) -> None:
        """Launches what is left of it, if there is one."""
        return

    @abstractmethod
    def close(self) -> None:
        """Frees what the backend holds, without waiting for other ranks."""


class HostBackend(Backend):
    """A backend for CPU memory. It also carries the engine's headers."""

    bytes_with_digest = -1  # an all-reduce up to this size may travel with its digest

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._news = threading.Event()

    @abstractmethod
    def agree(self, digest: int) -> bool:
        """Waits for all ranks. Did they give the same 63-bit number?"""

    def agree_and_allreduce(self, digest: int, tensor: Tensor, how: Reduction) -> bool:
        if not self.agree(digest):
            return False
        self.allreduce([tensor], how)
        return True

    def exchange(self, message: bytes) -> list[bytes]:
        """Returns every rank's message."""
        lengths = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        lengths[self.rank] = len(message)
        self.allgather([lengths], ranges_of([lengths.itemsize] * self.size))
        return list(map(bytes, self.gather_bytes(message, lengths.tolist())))

    def gather_bytes(self, message: bytes, lengths: Sequence[int]) -> list[memoryview]:
        """Does as `exchange`, where all ranks know the messages' lengths."""
        owned = ranges_of(lengths)
        joined = bytearray(owned[-1][1])
        joined[slice(*owned[self.rank])] = message
        self.allgather([torch.frombuffer(joined, dtype=torch.uint8)], owned)
        return [memoryview(joined)[begin:end] for begin, end in owned]

    # After a round that matched nothing, the engine idles until some rank has a new operation.
    # Over a network it hears of its own alone, and looks in on the others at short intervals.

    def listen_for_news(self) -> None:
        self._news.clear()

    def announce_news(self) -> None:
        self._news.set()

    def await_news(self) -> None:
        self._news.wait(0.002)
