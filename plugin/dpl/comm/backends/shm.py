"""The shared-memory backend: csrc's collectives over an anonymous file that a host's ranks map."""

import os
import secrets
from collections.abc import Sequence

from torch import Tensor

from dpl.comm import _native
from dpl.comm.backends.base import Backend, HostBackend, Range, Reduction, Waiter
from dpl.comm.backends.network import NetworkBackend
from dpl.comm.kernels import OP_CODES, TYPE_CODES, stream
from dpl_launcher.runtime.anonymous_file import anonymous_file

# A stage must fit a core's own cache beside the bytes being reduced. Where ranks share cores, each
# phase costs a round of context switches, so fewer and larger ones win.
_STAGE_BYTES = 256 << 10
_OVERSUBSCRIBED_STAGE_BYTES = 2 << 20
_LEAST_BYTES_PER_RANK = 4 << 10


class SharedMemoryUnavailable(Exception):
    """Raised on all ranks of the host, or on none."""


def _open_peers_file(path: str, name: str) -> int:
    # In another pid namespace the same path is some other process's file.
    if name not in os.readlink(path):
        raise OSError(f"{path} is not the file that its owner made")
    return os.open(path, os.O_RDWR)


def attach(host: NetworkBackend, waiter: Waiter, oversubscribed: bool) -> "_native.Segment":
    """Maps one file in all of a host's ranks. No folder names it, so it ends with them."""
    usual = _OVERSUBSCRIBED_STAGE_BYTES if oversubscribed else _STAGE_BYTES
    stage_bytes = max(usual, _LEAST_BYTES_PER_RANK * host.size)
    fd, offer, problem = None, None, None
    try:
        if host.rank == 0:
            try:
                name = f"dpl-{secrets.token_hex(8)}"
                fd = anonymous_file(name)
                os.ftruncate(fd, _native.segment_bytes(host.size, stage_bytes))
                offer = f"/proc/{os.getpid()}/fd/{fd}", name
            except OSError as error:
                problem = str(error)
        offer = host.gather_objects(offer)[0]
        if offer is not None:
            try:
                fd = _open_peers_file(*offer) if fd is None else fd
                segment = _native.attach(
                    fd, host.rank, host.size, stage_bytes, oversubscribed, waiter.check
                )
            except OSError as error:
                problem = str(error)
        if problems := [text for text in host.gather_objects(problem) if text]:
            raise SharedMemoryUnavailable(problems[0])
        return segment
    finally:
        if fd is not None:
            os.close(fd)


def _arithmetic(tensor: Tensor, how: Reduction) -> tuple[int, int, float, float, bool]:
    return TYPE_CODES[tensor.dtype], OP_CODES[how.op], how.weight, how.divisor, how.norm


def _bounds(owned: Sequence[Range]) -> tuple[list[int], list[int]]:
    return [begin for begin, _ in owned], [end for _, end in owned]


class ShmBackend(HostBackend):
    overlaps = False  # the transfer is itself work for the processor
    bytes_with_digest = 64 << 10

    def __init__(self, segment: "_native.Segment", fallback: Backend) -> None:
        """`fallback` spans the same ranks, and serves the rare all-to-all."""
        super().__init__(fallback.rank, fallback.size)
        self._segment, self._fallback = segment, fallback
        self._news_seen = 0

    def agree(self, digest: int) -> bool:
        return _native.agree(self._segment, digest)

    def agree_and_allreduce(self, digest: int, tensor: Tensor, how: Reduction) -> bool:
        return _native.agree_and_allreduce(
            self._segment, digest, tensor.data_ptr(), tensor.nbytes, _arithmetic(tensor, how)
        )

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> float | None:
        norm = _native.allreduce(self._segment, *stream(tensors), _arithmetic(tensors[0], how))
        return norm if how.norm else None

    def reduce(self, tensors: Sequence[Tensor], root: int, how: Reduction) -> None:
        """Reduces the tensors, and gives only `root` the result."""
        addresses, lengths = stream(tensors)
        bounds = _bounds(self._all_owned_by(root, sum(lengths)))
        arithmetic = _arithmetic(tensors[0], how)
        _native.reduce_scatter(self._segment, addresses, lengths, *bounds, arithmetic, 0)

    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        arithmetic = _arithmetic(source, how)
        _native.reduce_scatter(
            self._segment, *stream([source]), *_bounds(owned), arithmetic, out.data_ptr()
        )

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        self.allgather(tensors, self._all_owned_by(root, sum(t.nbytes for t in tensors)))

    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        """Fills in each rank's range of bytes. Here the ranges may have gaps between them."""
        _native.allgather(self._segment, *stream(tensors), *_bounds(owned))

    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        self._fallback.alltoall(source, sent, out, received)

    def _all_owned_by(self, root: int, length: int) -> list[Range]:
        return [(0, length if rank == root else 0) for rank in range(self.size)]

    def listen_for_news(self) -> None:
        self._news_seen = _native.news_count(self._segment)

    def announce_news(self) -> None:
        _native.announce_news(self._segment)

    def await_news(self) -> None:
        _native.await_news(self._segment, self._news_seen, 0.05)

    def close(self) -> None:
        del self._segment
        self._fallback.close()
