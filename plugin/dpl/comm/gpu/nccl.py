"""The NCCL backend. It queues work on the current stream, on torch's own memory, and returns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import cuda
from dpl.comm.backends.base import HALVES, Backend, HostBackend, Range, Reduction
from dpl.comm.engine.failure_detector import Transfer
from dpl.comm.engine.operation import Header
from dpl.comm.engine.scheduler import WORLD_KEY, GroupScheduler
from dpl.comm.events import Mark
from dpl.comm.gpu import nccl_library
from dpl.comm.gpu.fusion_buffer import flat, shared_windows, windows
from dpl.comm.gpu.launch_order import NcclLaunchOrder
from dpl.comm.gpu.reservation import Reservation
from dpl.comm.gpu.watchdog import NcclWatchdog, NcclWork
from dpl.comm.tensors import weigh

_BUCKET = Header(None, "bucket")
_TYPE_NAMES = {
    torch.bool: "UINT8",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    torch.int32: "INT32",
    torch.uint32: "UINT32",
    torch.int64: "INT64",
    torch.uint64: "UINT64",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    torch.float32: "FLOAT32",
    torch.float64: "FLOAT64",
}

# Queues the reduction of one dense tensor into another, by the op named, on a stream.
Launch = Callable[[Tensor, Tensor, str, int], None]


def _wire_type(dtype: torch.dtype, how: Reduction) -> torch.dtype:
    if how.widens(dtype):
        return torch.float32
    return dtype if dtype in _TYPE_NAMES else torch.int32  # it has no integers of 16 bits


def _reduce(values: Tensor, out: Tensor, how: Reduction, launch: Launch, stream: int) -> None:
    """Reduces `values` into `out`, which may be the same, with the arithmetic that NCCL lacks."""
    nans = None
    if how.op in ("min", "max") and values.is_floating_point():  # NCCL's may drop a NaN
        nans = torch.empty_like(out, dtype=torch.bool)
        launch(values.isnan(), nans, "max", stream)
    sent, dtype = values, _wire_type(values.dtype, how)
    if dtype != values.dtype or (how.weight != 1 and out is not values):
        sent = values.to(dtype, copy=True)
    weigh(sent, how.weight)
    result = sent if out is values else out if sent.dtype == out.dtype else sent.new_empty(len(out))
    launch(sent, result, how.op, stream)
    if how.divisor != 1:
        # Given a plain number, CUDA multiplies by its reciprocal, which rounds twice.
        exact = result.dtype not in HALVES
        result.div_(result.new_full((), how.divisor) if exact else how.divisor)
    if result is not out:
        out.copy_(result)
    if nans is not None:
        out.masked_fill_(nans, torch.nan)


def _are_even(ranges: Sequence[Range]) -> bool:
    return len({end - begin for begin, end in ranges}) == 1


def _filled(ranges: Sequence[Range]) -> Iterator[tuple[int, int, int]]:
    """Yields the rank, start and length of each range that is not empty."""
    return ((rank, begin, end - begin) for rank, (begin, end) in enumerate(ranges) if end > begin)


class NcclBackend(Backend):
    overlaps = True

    def __init__(
        self,
        host: HostBackend,
        scheduler: GroupScheduler,
        device: torch.device,
        launch_order: NcclLaunchOrder,
        watchdog: NcclWatchdog,
    ) -> None:
        """Prepares the backend. Only its first transfer builds the communicator."""
        self.rank, self.size = host.rank, host.size
        self._host, self._scheduler, self._device = host, scheduler, device
        self._launch_order, self._watchdog = launch_order, watchdog
        self._nccl = nccl_library.load()
        self._comm: Any = None
        self._codes = {
            (dtype, op): attrgetter(f"NCCL_{name}", f"NCCL_{op.upper()}")(self._nccl)
            for dtype, name in _TYPE_NAMES.items()
            for op in ("sum", "prod", "min", "max")
        }
        # Other groups need a round before each launch anyway: see launch_order.py.
        self.can_reserve = scheduler.key == WORLD_KEY

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> None:
        def queue(stream: int) -> None:
            for window in windows(tensors, tensors[0].dtype.to_real()):
                _reduce(window, window, how, self._queue_allreduce, stream)

        self._launch(queue)

    def _queue_allreduce(self, values: Tensor, out: Tensor, op: str, stream: int) -> None:
        codes = self._codes[values.dtype, op]
        self._comm.allReduce(values.data_ptr(), out.data_ptr(), values.numel(), *codes, stream)

    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        real = source.dtype.to_real()

        def scatter(values: Tensor, part: Tensor, op: str, stream: int) -> None:
            codes = self._codes[values.dtype, op]
            if _are_even(owned):
                self._comm.reduceScatter(
                    values.data_ptr(), part.data_ptr(), len(part), *codes, stream
                )
                return
            with self._grouped():
                for root, start, length in _filled(owned):
                    address = values.data_ptr() + start // real.itemsize * values.itemsize
                    count = length // real.itemsize
                    self._comm.reduce(address, part.data_ptr(), count, *codes, root, stream)

        def queue(stream: int) -> None:
            _reduce(flat(source, real), flat(out, real), how, scatter, stream)

        if source.numel():
            self._launch(queue)

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        def queue(stream: int) -> None:
            for window in windows(tensors, torch.uint8, written=self.rank != root):
                self._spread(window.data_ptr(), len(window), root, stream)

        self._launch(queue)

    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        def queue(stream: int) -> None:
            for window, ranges in shared_windows(tensors, owned):
                address, (begin, end) = window.data_ptr(), ranges[self.rank]
                if _are_even(ranges):
                    byte = self._nccl.NCCL_UINT8
                    self._comm.allGather(address + begin, address, end - begin, byte, stream)
                    continue
                with self._grouped():
                    for root, start, length in _filled(ranges):
                        self._spread(address + start, length, root, stream)

        self._launch(queue)

    def allgather_each(self, tensors: Sequence[Tensor]) -> None:
        def queue(stream: int) -> None:
            gather, byte = self._comm.allGather, self._nccl.NCCL_UINT8
            with self._grouped():
                for tensor in tensors:
                    address, length = tensor.data_ptr(), tensor.nbytes // self.size
                    gather(address + self.rank * length, address, length, byte, stream)

        self._launch(queue)

    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        def queue(stream: int) -> None:
            byte = self._nccl.NCCL_UINT8
            with self._grouped():
                for peer, start, length in _filled(sent):
                    self._comm.send(source.data_ptr() + start, length, byte, peer, stream)
                for peer, start, length in _filled(received):
                    self._comm.recv(out.data_ptr() + start, length, byte, peer, stream)

        self._launch(queue)

    def reserve(self, tensors: list[Tensor], allocated: Mark, site: str) -> Reservation:
        self.end_reservation()
        if self._comm is None:
            self._launch(lambda _: None)
        rounds, order = self._scheduler.rounds, self._launch_order
        assert rounds.streams is not None
        transfer = Transfer(self._scheduler, rounds.entered, _BUCKET, site)
        work = NcclWork(transfer, self._comm, reserved=tensors, peers_may_be_late=True)
        order.reservation = Reservation(
            work, allocated, rounds.streams.side, self._queue_sum, order, self._watchdog
        )
        return order.reservation

    def _queue_sum(self, tensor: Tensor, stream: int) -> None:
        for window in windows([tensor], tensor.dtype):
            self._queue_allreduce(window, window, "sum", stream)

    def end_reservation(self) -> None:
        if self.can_reserve and (reservation := self._launch_order.reservation):
            reservation.fill_in()
            self._launch_order.reservation, reservation.work.peers_may_be_late = None, False

    def close(self) -> None:
        """Destroys the communicator, for which NCCL needs all ranks of the group to be here."""
        self.end_reservation()
        if self._comm is not None:
            self._watchdog.destroy(self._comm, self._scheduler)

    def _spread(self, address: int, length: int, root: int, stream: int) -> None:
        self._comm.broadcast(address, address, length, self._nccl.NCCL_UINT8, root, stream)

    @contextmanager
    def _grouped(self) -> Iterator[None]:
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()

    def _launch(self, queue: Callable[[int], None]) -> None:
        """Calls `queue` with the stream to launch on, in this group's turn."""
        self._launch_order.in_turn(self._host, self._scheduler, self._launch_now, queue)

    def _launch_now(self, queue: Callable[[int], None]) -> None:
        # Inference mode allows writing to inference tensors too.
        with cuda.selected(self._device), _torch.inference_mode(True):
            if self._comm is None:
                self._connect()
            work = NcclWork(Transfer.under_way_on(self._scheduler), self._comm)
            stream = cuda.current_stream(self._device)
            self._watchdog.watch(work, self._launch_order.queue, work, stream, queue)

    def _connect(self) -> None:
        def make_id() -> Any:
            # NCCL allocates past torch, whose cache may hold all the GPU's memory in mid-training.
            cuda.api.empty_cache()
            return self._nccl.get_unique_id() if self.rank == 0 else b""

        def join() -> None:
            self._comm = self._nccl.NcclCommunicator(self.size, unique_id, self.rank)
            self._watchdog.adopt(self._comm, self._scheduler)

        if torch.are_deterministic_algorithms_enabled():
            # NVLink switches sum in an order that changes from call to call.
            os.environ.setdefault("NCCL_ALGO", "^NVLS,NVLSTree")
        unique_id = self._host.exchange(self._watchdog.watch_setup(self._scheduler, make_id))[0]
        self._watchdog.watch_setup(self._scheduler, join)
