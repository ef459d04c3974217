"""The MPI backend. Data moves by non-blocking calls alone, so that every wait can be ended."""

import math
import os
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from mpi4py import MPI
from torch import Tensor

from dpl.comm import _native, kernels
from dpl.comm.backends.base import Range, Waiter
from dpl.comm.backends.network import PIECE_BYTES, Network, NetworkBackend, Window, cut
from dpl.comm.job import JobInfo
from dpl.comm.peers.mpi import MpiPeers, allgather
from dpl.errors import DplError
from dpl_launcher.runtime import save_orders

T = TypeVar("T")

_SURE_TAGS = 1 << 15
_SPIN_SECONDS = 0.02
_CHECK_SECONDS = 0.02
_LONGEST_NAP = 0.0005
_IDLE_CALLS_BEFORE_NAP = 3

_SUMMED_BY_MPI = {
    kernels.TYPE_CODES[torch.float32]: MPI.FLOAT,
    kernels.TYPE_CODES[torch.float64]: MPI.DOUBLE,
}
_WORDS = {1: MPI.UINT8_T, 2: MPI.UINT16_T, 4: MPI.UINT32_T, 8: MPI.UINT64_T}

# MPI cannot cancel a collective and may still write to its buffers; so they are kept alive.
_abandoned: list[tuple[list[MPI.Request], list[torch.UntypedStorage]]] = []
# Communicators on which a peer may have sent what this rank never received. MPI would reuse a freed
# one's context, and deliver that message to the new owner. The next init() decides what to do.
_retired: list[MPI.Intracomm] = []


def complete(
    requests: list[MPI.Request], waiter: Waiter, oversubscribed: bool, memory: Sequence[Tensor] = ()
) -> None:
    """Drives `requests` to their end: MPI makes progress only while it is being called.

    `memory` has the tensors that the requests know by address alone.
    """
    save_orders.stand_still_if_saving()
    if MPI.Request.Testall(requests):
        return
    start = checked = time.monotonic()
    quickest, idle_calls = math.inf, 0
    try:
        while True:
            save_orders.stand_still_if_saving()
            before = time.monotonic()
            if MPI.Request.Testall(requests):
                return
            now = time.monotonic()
            # One call may move only a few kilobytes, and does not say whether it moved any. One
            # that took much longer than the quickest did, so more may be waiting.
            quickest = min(quickest, now - before)
            idle_calls = 0 if now - before > 4 * quickest else idle_calls + 1
            if now - checked > _CHECK_SECONDS:
                waiter.check()
                checked = now
            if idle_calls < _IDLE_CALLS_BEFORE_NAP:
                continue
            if now - start > _SPIN_SECONDS or not waiter.urgent:
                time.sleep(min(_LONGEST_NAP, (now - start) / 8))
                idle_calls = 0
            elif oversubscribed:
                os.sched_yield()
    except BaseException:
        _abandoned.append((requests, [tensor.untyped_storage() for tensor in memory]))
        raise


@cache
def _labelled_type(dtype: torch.dtype) -> MPI.Datatype:
    """Makes a datatype named by the kernel's type code, since mpi4py allows too few ops."""
    datatype = _WORDS[dtype.to_real().itemsize].Dup()
    datatype.name = str(kernels.TYPE_CODES[dtype])
    return datatype


@cache
def _kernel_op(op: str) -> MPI.Op:
    """Makes an MPI op from csrc's kernel.

    MPI has no half precision, and its min and max of a NaN may differ from rank to rank.
    """

    def combine(source: Any, target: Any, datatype: MPI.Datatype) -> None:
        source, target = MPI.buffer(source), MPI.buffer(target)
        codes = int(datatype.name), kernels.OP_CODES[op]
        _native.combine(*codes, source.address, target.address, target.nbytes)

    return MPI.Op.Create(combine, commute=True)


def _bytes_at(address: int, begin: int, end: int) -> MPI.buffer:
    return MPI.buffer.fromaddress(address + begin, end - begin)


@contextmanager
def _within_limit() -> Iterator[None]:
    try:
        yield
    except MPI.Exception as error:
        cause = str(error).rpartition(": ")[2]
        raise DplError(
            f"MPI cannot make another communicator ({cause}). MPICH has about 2,000, and a group "
            "takes up to three. Call free() on the groups that are no longer needed."
        ) from error


class MpiBackend(NetworkBackend):
    def __init__(self, comm: MPI.Intracomm, waiter: Waiter, oversubscribed: bool) -> None:
        """Takes over `comm`."""
        super().__init__(comm.rank, comm.size)
        self._comm, self._waiter, self._oversubscribed = comm, waiter, oversubscribed

    def _complete(self, requests: list[MPI.Request], *memory: Tensor) -> None:
        complete(requests, self._waiter, self._oversubscribed, memory)

    def gather_objects(self, value: T) -> list[T]:
        return allgather(self._comm, value)

    def split(self, parts: Sequence[Sequence[int]]) -> "MpiBackend | None":
        colour = next((part[0] for part in parts if self.rank in part), MPI.UNDEFINED)
        with _within_limit():
            comm = self._comm.Split(colour, self.rank)
        return MpiBackend(MPI.Intracomm(comm), self._waiter, self._oversubscribed) if comm else None

    def agree(self, digest: int) -> bool:
        extremes = array("q", (digest, -digest))
        self._complete([self._comm.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)])
        return extremes[0] == -extremes[1]

    def _reduce_window(self, window: Window, dtype: torch.dtype, op: str) -> None:
        code = kernels.TYPE_CODES[dtype]
        if op == "sum" and code in _SUMMED_BY_MPI:
            datatype, combine = _SUMMED_BY_MPI[code], MPI.SUM
        else:
            datatype, combine = _labelled_type(dtype), _kernel_op(op)
        pieces = [_bytes_at(window.address, *piece) for piece in cut(0, window.length, PIECE_BYTES)]
        requests = [self._comm.Iallreduce(MPI.IN_PLACE, [p, datatype], combine) for p in pieces]
        self._complete(requests, window.owner)

    def _broadcast_window(self, window: Window, root: int) -> None:
        whole = _bytes_at(window.address, 0, window.length)
        self._complete([self._comm.Ibcast([whole, MPI.BYTE], root)], window.owner)

    def _gather_window(self, window: Window, owned: Sequence[Range]) -> None:
        starts, counts = [begin for begin, _ in owned], [end - begin for begin, end in owned]
        parts = [_bytes_at(window.address, 0, window.length), counts, starts, MPI.BYTE]
        self._complete([self._comm.Iallgatherv(MPI.IN_PLACE, parts)], window.owner)

    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        directions = ((self._comm.Irecv, out, received), (self._comm.Isend, source, sent))
        requests = [
            start([_bytes_at(tensor.data_ptr(), *part), MPI.BYTE], peer, 0)
            for start, tensor, ranges in directions
            for peer, span in enumerate(ranges)
            for part in cut(*span)
        ]
        self._complete(requests, source, out)

    def close(self) -> None:
        if self._waiter.broken:
            _retired.append(self._comm)
        else:
            self._comm.Free()


class MpiNetwork(Network):
    def __init__(self, job: JobInfo) -> None:
        self._job = job
        self._parent: MPI.Intracomm | None = None

    def connect(self, ranks: tuple[int, ...], tag: int, waiter: Waiter) -> MpiBackend:
        parent, tag = self._parent or self._open(waiter), tag % _SURE_TAGS
        self._await_members(parent, ranks, tag, waiter)
        everyone = parent.Get_group()
        members = everyone.Incl(ranks)
        with _within_limit():
            comm = parent.Create_group(members, tag)
        members.Free()
        everyone.Free()
        return MpiBackend(comm, waiter, self._job.oversubscribed)

    def _open(self, waiter: Waiter) -> MPI.Intracomm:
        assert isinstance(self._job.peers, MpiPeers)
        parent, request = self._job.peers.comm.Idup()
        complete([request], waiter, self._job.oversubscribed)
        self._parent = parent
        cut_short = bytearray([self._job.cut_short])
        parent.Allreduce(MPI.IN_PLACE, [cut_short, MPI.UINT8_T], MPI.MAX)
        for comm in () if cut_short[0] else _retired:
            comm.Free()
        _retired.clear()
        self._job.cut_short = False
        return parent

    def _await_members(
        self, parent: MPI.Intracomm, ranks: tuple[int, ...], tag: int, waiter: Waiter
    ) -> None:
        """Runs a dissemination barrier, since MPI's own set-up calls have no deadline."""
        me, distance = ranks.index(self._job.rank), 1
        while distance < len(ranks):
            requests = [
                parent.Isend(b"", ranks[(me + distance) % len(ranks)], tag),
                parent.Irecv(bytearray(), ranks[me - distance], tag),
            ]
            complete(requests, waiter, self._job.oversubscribed)
            distance *= 2

    def forget(self, tag: int) -> None:
        pass

    def close(self) -> None:
        if self._parent is not None:
            _retired.append(self._parent)
