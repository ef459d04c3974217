"""Sends a running operation's transfers to the group's backend for the tensors' device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from dpl import messages
from dpl.comm.backends.base import Backend, HostBackend, Range, Reduction

T = TypeVar("T")


@dataclass
class Counters:
    collectives: int = 0
    bytes_sent: int = 0  # payload that this rank gave to others; no headers, no relaying


class Communicator:
    """Has the methods of Backend. The tensors of one call lie on one device."""

    def __init__(
        self, host: HostBackend, counters: Counters, backend_on: Callable[[torch.device], Backend]
    ) -> None:
        """`backend_on` makes the backend for a GPU, and does not communicate."""
        self.host, self.rank, self.size = host, host.rank, host.size
        self._counters, self._backend_on = counters, backend_on
        self._backends: dict[torch.device, Backend] = {}

    def backend_for(self, device: torch.device) -> Backend:
        if (backend := self._backends.get(device)) is None:
            on_host = device.type == "cpu" or self.size == 1
            backend = self._backends[device] = self.host if on_host else self._backend_on(device)
        return backend

    def count(self, bytes_sent: int) -> None:
        self._counters.collectives += 1
        self._counters.bytes_sent += bytes_sent if self.size > 1 else 0

    def bytes_sent(self) -> int:
        return self._counters.bytes_sent

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> float | None:
        self.count(sum([tensor.nbytes for tensor in tensors]))
        return self.backend_for(tensors[0].device).allreduce(tensors, how)

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        self.count(sum([tensor.nbytes for tensor in tensors]) if root == self.rank else 0)
        self.backend_for(tensors[0].device).broadcast(tensors, root)

    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        self.count(self._own_bytes(owned))
        self.backend_for(tensors[0].device).allgather(tensors, owned)

    def allgather_each(self, tensors: Sequence[Tensor]) -> None:
        self.count(sum([tensor.nbytes for tensor in tensors]) // self.size)
        self.backend_for(tensors[0].device).allgather_each(tensors)

    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        self.count(source.nbytes - self._own_bytes(owned))
        self.backend_for(source.device).reduce_scatter(source, owned, out, how)

    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        self.count(source.nbytes - self._own_bytes(sent))
        self.backend_for(source.device).alltoall(source, sent, out, received)

    def end_reservation(self) -> None:
        for backend in self._backends.values():
            backend.end_reservation()

    def compare(self, value: T) -> list[T]:
        """Gathers a small value from every rank. For rare cases, as it grows with the group."""
        return list(map(messages.loads, self.host.exchange(messages.dumps(value))))

    def _own_bytes(self, ranges: Sequence[Range]) -> int:
        begin, end = ranges[self.rank]
        return end - begin

    def close(self, together: bool) -> None:
        """Frees the backends. Unless all ranks do so together, NCCL's part waits for shutdown()."""
        try:
            for backend in self._backends.values():
                if together and backend is not self.host:
                    backend.close()
        finally:
            self.host.close()
