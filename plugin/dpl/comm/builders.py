"""Builds the collectives of all three interfaces, for `GroupScheduler.run` or `submit`.

An interface checks its arguments, names the header, and shapes the result with `then`. Data moves
in rows, the slices along dim 0, or in a flat tensor's elements. Ranks count within the group.
"""

import io
import pickle
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import index
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from dpl import _torch, messages, tracing
from dpl.comm import tensors
from dpl.comm.backends.base import Range, Reduction, ranges_of
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, BareRound, Header, Operation, digest_of
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.errors import MismatchError, name_ranks
from dpl.messages.arrays import load_tensors

Run = Callable[[Communicator, AllMetadata], Any]


def by_rank(all_metadata: AllMetadata) -> list[Any]:
    """Lists every rank's metadata, in rank order."""
    spread = {rank: metadata for metadata, ranks in all_metadata.items() for rank in ranks}
    return [spread[rank] for rank in range(len(spread))]


def even_split(count: int, parts: int) -> list[int]:
    """Splits `count` into `parts` numbers, of which the first `count % parts` are one larger."""
    return [count // parts + (part < count % parts) for part in range(parts)]


# Moving data, inside an operation that has matched.


def _new_rows(like: Tensor, count: int) -> Tensor:
    return like.new_empty((count, *like.shape[1:]))


def _row_ranges(like: Tensor, counts: Sequence[int]) -> list[Range]:
    row_bytes = like.shape[1:].numel() * like.itemsize
    return ranges_of([count * row_bytes for count in counts])


def gather_rows(
    comm: Communicator, rows: Tensor, counts: Sequence[int], out: Tensor | None = None
) -> Tensor:
    """Joins all ranks' rows, of which rank r has `counts[r]`. This rank's may lie in `out`."""
    if out is None:
        out = _new_rows(rows, sum(counts))
        out.split(list(counts))[comm.rank].copy_(rows)
    elif (own := out.detach().split(list(counts))[comm.rank]).data_ptr() != rows.data_ptr():
        tensors.write_back(own, rows)
    comm.allgather([out], _row_ranges(rows, counts))
    return out


def exchange_rows(
    comm: Communicator,
    rows: Tensor,
    sent: Sequence[int],
    received: Sequence[int],
    out: Tensor | None = None,
) -> Tensor:
    """Sends the next `sent[r]` rows to each rank r, and joins the `received[r]` from each."""
    out = _new_rows(rows, sum(received)) if out is None else out
    comm.alltoall(rows, _row_ranges(rows, sent), out, _row_ranges(rows, received))
    return out


class SparseEntries(NamedTuple):
    """The indices and values of a sparse COO tensor, with one row for each entry."""

    indices: Tensor
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "SparseEntries":
        return cls(_torch.stored_indices(tensor).t(), _torch.stored_values(tensor))

    @classmethod
    def empty(
        cls, shape: Sequence[int], dims: int, dtype: torch.dtype, device: torch.device
    ) -> "SparseEntries":
        indices = torch.empty((0, dims), dtype=torch.int64, device=device)
        return cls(indices, indices.new_empty((0, *shape[dims:]), dtype=dtype))

    def allreduce(self, comm: Communicator, counts: Sequence[int]) -> "SparseEntries":
        """Sums over the ranks by joining their entries, of which rank r has `counts[r]`."""
        return SparseEntries(*(gather_rows(comm, rows, counts) for rows in self))

    def to_tensor(self, shape: tuple[int, ...]) -> Tensor:
        return torch.sparse_coo_tensor(self.indices.t(), self.values, shape, check_invariants=False)


# The collectives, under a header of the caller's. The tensors have been checked.


class Collective(Operation):
    """An operation on tensors that lie where `like` does."""

    all_metadata: AllMetadata  # every rank's, once it has run
    _finish: Callable[[Any], Any] | None = None

    def __init__(self, header: Header, like: Tensor, run: Run, metadata: Hashable = None) -> None:
        self.header, self._run, self.metadata, self.on_host = header, run, metadata, like.is_cpu

    def then(self, finish: Callable[[Any], Any]) -> "Collective":
        """Makes `finish(result)` the result. It runs inside the operation, and on its stream."""
        self._finish = finish
        return self

    def run(self, comm: Communicator, all_metadata: AllMetadata) -> Any:
        self.all_metadata = all_metadata
        result = self._run(comm, all_metadata)
        return result if self._finish is None else self._finish(result)


def allreduce_sparse(header: Header, own: SparseEntries) -> Collective:
    """Sums sparse tensors. The result is all ranks' entries, uncoalesced."""

    def run(comm: Communicator, all_metadata: AllMetadata) -> SparseEntries:
        return own.allreduce(comm, by_rank(all_metadata))

    return Collective(header, own.values, run, len(own.values))


def broadcast_values(header: Header, values: Tensor, root: int) -> Collective:
    return Collective(header, values, lambda comm, all_metadata: comm.broadcast([values], root))


def allgather_rows(
    header: Header, rows: Tensor, counts: Sequence[int] = (), out: Tensor | None = None
) -> Collective:
    """Joins all ranks' rows. Without `counts`, each rank tells the others how many it has."""

    def run(comm: Communicator, all_metadata: AllMetadata) -> Tensor:
        return gather_rows(comm, rows, counts or by_rank(all_metadata), out)

    return Collective(header, rows, run, None if counts else len(rows))


def reduce_scatter_rows(
    scheduler: GroupScheduler, header: Header, rows: Tensor, counts: Sequence[int], how: Reduction
) -> Collective:
    """Reduces the rows, and gives each rank r the next `counts[r]` of them in a new tensor."""
    out = _new_rows(rows, counts[scheduler.rank])

    def run(comm: Communicator, all_metadata: AllMetadata) -> Tensor:
        comm.reduce_scatter(rows, _row_ranges(rows, counts), out, how)
        return out

    return Collective(header, rows, run)


def alltoall_rows(
    scheduler: GroupScheduler,
    header: Header,
    rows: Tensor,
    sent: Sequence[int],
    expected: Sequence[int] = (),
    out: Tensor | None = None,
) -> Collective:
    """Exchanges rows between all ranks. The result is those that arrive, and each sender's count.

    With `expected`, all ranks fail if any of them would receive other counts than it expects.
    """

    def run(comm: Communicator, all_metadata: AllMetadata) -> tuple[Tensor, list[int]]:
        counts = by_rank(all_metadata)
        if expected:
            _check_counts(header.kind, scheduler.ranks, counts)
        received = [theirs[comm.rank] for theirs, _ in counts]
        return exchange_rows(comm, rows, sent, received, out), received

    return Collective(header, rows, run, (tuple(sent), tuple(expected)))


def _check_counts(kind: str, ranks: Sequence[int], counts: Sequence[Any]) -> None:
    for sender, (sent, _) in enumerate(counts):
        for receiver, (_, expected) in enumerate(counts):
            if sent[receiver] != expected[sender]:
                raise MismatchError(
                    f"in {kind}, rank {ranks[sender]} sends {sent[receiver]} elements to rank "
                    f"{ranks[receiver]}, which expects {expected[sender]}",
                    {ranks[sender], ranks[receiver]},
                )


class _Unpickler(pickle.Unpickler):
    """Reads another rank's value. What lay on that rank's GPU comes to this rank's device."""

    def __init__(self, data: bytes | memoryview, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _torch.UNPICKLES_STORAGE:
            return lambda data: load_tensors(io.BytesIO(data), self._device, False)
        return super().find_class(module, name)


def gather_objects(
    scheduler: GroupScheduler, header: Header, value: Any, gives: bool = True
) -> list[Any]:
    """Gathers a script's objects by pickling, and blocks. A rank that gives none has None.

    Unpickling can run any code, so this is only for calls whose docs say that they pickle.
    """
    pickles = gather_packed(scheduler, header, lambda: cloudpickle.dumps(value) if gives else b"")
    return [
        value
        if gives and rank == scheduler.rank
        else (_Unpickler(data, scheduler.device).load() if data else None)
        for rank, data in enumerate(pickles)
    ]


def values_if_all_give_one(scheduler: GroupScheduler, header: Header, value: Hashable) -> list[Any]:
    """Lists the ranks' distinct values, or none if some rank comes to another call instead."""
    operation = BareRound(header, value)
    operation.optional = True
    return list(scheduler.run(operation) or ())


def gather_values(scheduler: GroupScheduler, header: Header, value: Any) -> list[Any]:
    """Gathers data from every rank, and blocks. dpl.messages says what counts as data."""
    packed = gather_packed(scheduler, header, lambda: messages.dumps(value))
    return [messages.loads(data, scheduler.device) for data in packed]


def gather_packed(
    scheduler: GroupScheduler, header: Header, pack: Callable[[], bytes]
) -> list[memoryview]:
    """Gathers what `pack` returns on each rank. If it raises on some, this does on all."""
    own, metadata = b"", 0
    problem: Exception | None = None
    try:
        own = pack()
        metadata = len(own)
    except Exception as error:
        problem = error

    def run(comm: Communicator, all_metadata: AllMetadata) -> list[memoryview]:
        for text, ranks in all_metadata.items():
            if isinstance(text, str):
                culprits = [scheduler.ranks[rank] for rank in ranks]
                message = (
                    f"{name_ranks(culprits)} cannot pickle the value for {header.kind}: {text}"
                )
                raise MismatchError(message, culprits) from problem
        comm.count(len(own))
        return comm.host.gather_bytes(own, by_rank(all_metadata))

    return list(scheduler.run(Operation(header, run, repr(problem) if problem else metadata)))


# The collectives with dpl's own checks and headers, which the other interfaces use where they fit.


@lru_cache(maxsize=1024)
def _allreduce_plan(
    channel: Hashable,
    kind: str,
    op: str,
    size: int,
    shape: torch.Size,
    dtype: torch.dtype,
    cpu: bool,
    entry: str,
) -> tuple[Header, int, Reduction, int]:
    how = tensors.reduction(op, dtype, size)
    details = ("shape", tuple(shape)), ("dtype", dtype), ("device", "cpu" if cpu else "cuda")
    header = Header(channel, kind, (*details, ("op", op), *[("entry", entry)] * bool(entry)))
    return header, digest_of(header, None), how, shape.numel() * dtype.itemsize


class Allreduce(Operation):
    """Reduces one tensor in place. A small one travels with the header, and so saves a round."""

    def __init__(
        self,
        scheduler: GroupScheduler,
        channel: Hashable,
        tensor: Tensor,
        op: str,
        kind: str = "allreduce",
        store: Callable[[Tensor, Tensor], Any] = tensors.write_back,
        entry: str = "",
    ) -> None:
        """`store` gets the tensor and its reduced values, and returns the result.

        `entry` goes into the header, where the tensor is one entry of a dict.
        """
        tensors.check(tensor, written=True)
        self.on_host = tensor.is_cpu
        self.header, self._digest, self._how, self._bytes = _allreduce_plan(
            channel, kind, op, scheduler.size, tensor.shape, tensor.dtype, self.on_host, entry
        )
        self._tensor, self._values, self._store = tensor, tensors.plain(tensor), store

    def run(self, comm: Communicator, all_metadata: AllMetadata) -> Any:
        comm.allreduce([self._values], self._how)
        return self._store(self._tensor, self._values)

    def attempt(self, comm: Communicator) -> bool:
        values, traced = self._values, self.announced is not None
        # Waiting and the transfer are timed apart, unless the values travel with the digest.
        if not self.on_host or self._bytes > comm.host.bytes_with_digest:
            return super().attempt(comm)
        digest = self._digest ^ self.salt if self.salt else self._digest
        if not comm.host.agree_and_allreduce(digest, values, self._how):
            return False
        if traced:
            with tracing.span(self.activity(tracing.Kind.TRANSFER), comm.bytes_sent):
                comm.count(self._bytes)
        else:
            comm.count(self._bytes)
        self.result = self._store(self._tensor, values)
        return True


def broadcast(scheduler: GroupScheduler, channel: Hashable, tensor: Tensor, root: int) -> Operation:
    tensors.check(tensor, written=scheduler.rank != root)
    values, root_rank = tensors.plain(tensor), scheduler.ranks[root]
    header = Header(channel, "broadcast", (*tensors.signature(tensor), ("root", root_rank)))
    return broadcast_values(header, values, root).then(
        lambda _: tensor if scheduler.rank == root else tensors.write_back(tensor, values)
    )


def transfer(pair: GroupScheduler, channel: Hashable, tensor: Tensor, source: int) -> Operation:
    """Sends or receives the tensor, in the group of just those two ranks."""
    operation = broadcast(pair, (channel, source), tensor, source)
    ends = ("src", pair.ranks[source]), ("dst", pair.ranks[1 - source])
    operation.header = Header((channel, source), "send/recv", (*tensors.signature(tensor), *ends))
    operation.advice = "send() returns only once the other rank has called recv()."
    operation.any_thread = True
    return operation


def _as_rows(tensor: Tensor) -> Tensor:
    tensors.check(tensor)
    values = tensors.plain(tensor).detach()
    return values if values.dim() else values.view(1)


def allgather(
    scheduler: GroupScheduler, channel: Hashable, tensor: Tensor, kind: str = "allgather"
) -> Collective:
    rows = _as_rows(tensor)
    return allgather_rows(Header(channel, kind, tensors.signature(rows, 1)), rows)


def reduce_scatter(
    scheduler: GroupScheduler, channel: Hashable, tensor: Tensor, op: str
) -> Operation:
    rows = _as_rows(tensor)
    how = tensors.reduction(op, rows.dtype, scheduler.size)
    header = Header(channel, "reduce_scatter", (*tensors.signature(tensor), ("op", op)))
    return reduce_scatter_rows(scheduler, header, rows, even_split(len(rows), scheduler.size), how)


def alltoall(
    scheduler: GroupScheduler,
    channel: Hashable,
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None,
) -> Operation:
    rows = _as_rows(tensor)
    sent = even_split(len(rows), scheduler.size) if splits is None else [index(n) for n in splits]
    if len(sent) != scheduler.size or min(sent) < 0 or sum(sent) != len(rows):
        raise ValueError(
            f"splits must be {scheduler.size} row counts that add up to {len(rows)}, not {sent}"
        )
    header = Header(channel, "alltoall", tensors.signature(rows, 1))
    return alltoall_rows(scheduler, header, rows, sent)


def barrier(channel: Hashable) -> Operation:
    operation = Operation(Header(channel, "barrier"), lambda comm, all_metadata: comm.count(0))
    operation.on_host = True
    return operation
