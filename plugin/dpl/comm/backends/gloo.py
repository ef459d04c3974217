"""The Gloo backend, for jobs that met through torch's store."""

import ctypes
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from dpl.comm import _native, kernels
from dpl.comm.backends.base import Range, Waiter, ranges_of
from dpl.comm.backends.network import PIECE_BYTES, Network, NetworkBackend, Window, cut
from dpl.comm.job import JobInfo
from dpl.comm.peers import gloo_groups
from dpl.comm.peers.keepalive import KeptAlive
from dpl.comm.peers.store import StorePeers
from dpl.errors import DplError, PeerError, name_ranks

T = TypeVar("T")

_CHECK_INTERVAL = timedelta(seconds=gloo_groups.CHECK_SECONDS)
# A connection breaks before the news of why it did has come.
_SECONDS_FOR_CAUSE = 5.0
# Gloo's min and max of a NaN may differ from rank to rank, and it lacks some types.
_SUMMED_BY_GLOO = (torch.float32, torch.float64)


def _tensor_at(address: int, length: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    if length == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=dtype)


class GlooNetwork(Network):
    """Keeps the connections across resets, and past shutdown() until all ranks are done with them.

    Closing one at once could cut off a peer that is still in the last transfer.
    """

    def __init__(self, job: JobInfo, session: int) -> None:
        assert isinstance(job.peers, StorePeers)
        self.peers, self._session = job.peers, session
        self._meetings: Counter[str] = Counter()

    def connect(self, ranks: tuple[int, ...], tag: int, waiter: Waiter) -> "GlooBackend":
        backend = GlooBackend(self, ranks, f"{self._session}/{tag}", waiter)
        backend.gather_objects(None)
        if len(ranks) == self.peers.size:
            self.peers.close_gloo_groups(lambda name: not name.startswith(f"{self._session}/"))
        return backend

    def next_meeting(self, name: str) -> str:
        self._meetings[name] += 1
        return f"{name}/{self._meetings[name]}"

    def forget(self, tag: int) -> None:
        prefix = f"{self._session}/{tag}/"
        self.peers.close_gloo_groups(lambda name: name.startswith(prefix))
        for name in list(self._meetings):
            if name.startswith(prefix):
                del self._meetings[name]

    def close(self) -> None:
        pass


class GlooBackend(NetworkBackend):
    """It connects at its first transfer, so a job on one host may never open a port."""

    def __init__(
        self, network: GlooNetwork, ranks: Sequence[int], parent: str, waiter: Waiter
    ) -> None:
        """`ranks` are global."""
        super().__init__(ranks.index(network.peers.rank), len(ranks))
        self._network, self._peers, self._ranks = network, network.peers, ranks
        self._name = f"{parent}/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"
        self._waiter = waiter

    def gather_objects(self, value: T) -> list[T]:
        store, key = self._peers.store, self._network.next_meeting(self._name)
        abandoned = False

        def gather() -> list[T]:
            store.put(f"{key}/of/{self.rank}", value)
            if store.add(f"{key}/written", 1) == self.size:
                parts = (store.get(f"{key}/of/{rank}", remove=True) for rank in range(self.size))
                store.put(f"{key}/whole", list(parts))
            nap = 0.0002
            while not store.has(f"{key}/whole"):
                if abandoned:
                    return []
                time.sleep(nap := min(nap * 1.5, max(0.02, self.size / 2000)))
            values: list[T] = store.get(f"{key}/whole")
            if store.add(f"{key}/read", 1) == self.size:
                store.get(f"{key}/whole", remove=True)
                store.remove(f"{key}/written")
                store.remove(f"{key}/read")
            return values

        try:
            return self._blocking(gather)
        finally:
            abandoned = True

    def split(self, parts: Sequence[Sequence[int]]) -> "GlooBackend | None":
        for part in parts:
            if self.rank in part:
                ranks = tuple(self._ranks[index] for index in part)
                return GlooBackend(self._network, ranks, self._name, self._waiter)
        return None

    def agree(self, digest: int) -> bool:
        # In one step, where Gloo's all-reduce would go twice round a ring.
        own = torch.full((self.size,), digest, dtype=torch.int64, device="cpu")
        theirs = torch.empty_like(own)
        self._complete(lambda group: [group.alltoall_base(theirs, own, [], [])])
        return torch.equal(own, theirs)

    def _reduce_window(self, window: Window, dtype: torch.dtype, op: str) -> None:
        (address, length, _), dtype = window, dtype.to_real()
        if op == "sum" and dtype in _SUMMED_BY_GLOO:
            pieces = _tensor_at(address, length, dtype).split(PIECE_BYTES // dtype.itemsize)
            return self._complete(lambda group: [group.allreduce([piece]) for piece in pieces])
        # Each rank reduces one part with csrc's kernel, and gives the others the result.
        count, extra = divmod(length // dtype.itemsize, self.size)
        lengths = [(count + (rank < extra)) * dtype.itemsize for rank in range(self.size)]
        owned, own = ranges_of(lengths), lengths[self.rank]
        whole = _tensor_at(address, length)
        parts = whole.new_empty(self.size, own)
        self.alltoall(whole, owned, parts, ranges_of([own] * self.size))
        codes = kernels.TYPE_CODES[dtype], kernels.OP_CODES[op]
        for part in parts[1:] if own else ():
            _native.combine(*codes, part.data_ptr(), parts.data_ptr(), own)
        whole[slice(*owned[self.rank])] = parts[0]
        self._gather_window(window, owned)

    def _broadcast_window(self, window: Window, root: int) -> None:
        owned = [(0, window.length if rank == root else 0) for rank in range(self.size)]
        self._gather_window(window, owned)

    def _gather_window(self, window: Window, owned: Sequence[Range]) -> None:
        # Gloo's own all-gather wants parts of one length.
        pieces = [
            (_tensor_at(window.address + begin, end - begin), root)
            for root, span in enumerate(owned)
            for begin, end in cut(*span, PIECE_BYTES)
        ]
        self._complete(lambda group: [group.broadcast(*piece) for piece in pieces])

    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        def span_of(tensor: Tensor, ranges: Sequence[Range]) -> Tensor:
            return _tensor_at(tensor.data_ptr() + ranges[0][0], ranges[-1][1] - ranges[0][0])

        buffers = span_of(out, received), span_of(source, sent)
        lengths = [[end - begin for begin, end in ranges] for ranges in (received, sent)]
        self._complete(lambda group: [group.alltoall_base(*buffers, *lengths)])

    def _complete(self, start: Callable[[Any], list[Any]]) -> None:
        """Starts transfers, and returns or raises only once Gloo is done with their memory."""
        group = (self._peers.gloo_groups.get(self._name) or self._connect()).group
        works = start(group)
        try:
            for work in works:
                while not self._ends_soon(work):
                    self._waiter.check()
        except BaseException:
            gloo_groups.abort(group)
            while not all(work.is_completed() for work in works):
                time.sleep(0.001)
            raise

    def _ends_soon(self, work: Any) -> bool:
        try:
            return bool(work.wait(_CHECK_INTERVAL))
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return bool(work.wait())
        except RuntimeError as error:
            self._raise_cause(error)

    def _connect(self) -> KeptAlive:
        # A prefix that none of dpl's own keys have, since all under it are removed.
        store = self._peers.store.within(f"gloo/{hashlib.sha256(self._name.encode()).hexdigest()}")
        address = self._peers.address_among(self._ranks)
        group = self._blocking(
            lambda: gloo_groups.connect(store.torchs, self.rank, self.size, address)
        )
        kept = self._peers.gloo_groups[self._name] = KeptAlive(group)
        return kept

    def _blocking(self, call: Callable[[], T]) -> T:
        try:
            return gloo_groups.interruptibly(call, self._waiter.check)
        except DplError:
            raise
        except RuntimeError as error:
            self._raise_cause(error)

    def _raise_cause(self, error: RuntimeError) -> NoReturn:
        limit = time.monotonic() + _SECONDS_FOR_CAUSE
        while time.monotonic() < limit:
            self._waiter.check()
            time.sleep(gloo_groups.CHECK_SECONDS)
        others = [rank for rank in self._ranks if rank != self._peers.rank]
        raise PeerError(
            f"rank {self._peers.rank} has lost its connection in a group with "
            f"{name_ranks(others)}: {error}",
            others if len(others) == 1 else (),
        ) from None

    def close(self) -> None:
        pass  # see GlooNetwork
