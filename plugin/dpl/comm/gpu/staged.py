"""The backend for GPU tensors without NCCL: through pinned host memory and the host's backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dpl.comm import cuda
from dpl.comm.backends.base import Backend, HostBackend, Range, Reduction
from dpl.comm.gpu.fusion_buffer import flat, shared_windows, windows


@contextmanager
def _on_host(tensor: Tensor, read: bool = True, written: bool = True) -> Iterator[Tensor]:
    staged = cuda.pinned_like(tensor)
    if read:
        staged.copy_(tensor)  # waits for the current stream alone
    yield staged
    if written:
        tensor.copy_(staged, non_blocking=True)  # torch keeps pinned memory until this is over


class StagedBackend(Backend):
    overlaps = True

    def __init__(self, host: HostBackend) -> None:
        self.rank, self.size, self._host = host.rank, host.size, host

    @torch.inference_mode()
    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> None:
        for window in windows(tensors, tensors[0].dtype):
            with _on_host(window) as staged:
                self._host.allreduce([staged], how._replace(norm=False))

    @torch.inference_mode()
    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        with (
            _on_host(flat(source, source.dtype), written=False) as staged_source,
            _on_host(flat(out, out.dtype), read=False) as staged_out,
        ):
            self._host.reduce_scatter(staged_source, owned, staged_out, how)

    @torch.inference_mode()
    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        receives = self.rank != root
        for window in windows(tensors, torch.uint8, receives):
            with _on_host(window, not receives, receives) as staged:
                self._host.broadcast([staged], root)

    @torch.inference_mode()
    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        for window, ranges in shared_windows(tensors, owned):
            with _on_host(window, read=False) as staged:
                own = slice(*ranges[self.rank])
                staged[own].copy_(window[own])
                self._host.allgather([staged], ranges)

    @torch.inference_mode()
    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        with (
            _on_host(flat(source, source.dtype), written=False) as staged_source,
            _on_host(flat(out, out.dtype), read=False) as staged_out,
        ):
            self._host.alltoall(staged_source, sent, staged_out, received)

    def close(self) -> None:
        pass
