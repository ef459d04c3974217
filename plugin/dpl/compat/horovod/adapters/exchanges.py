"""Adapts the shared builders to Horovod's collectives, apart from the dense all-reduce."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from dpl.comm import builders
from dpl.comm.backends.communicator import Communicator
from dpl.comm.builders import Collective, SparseEntries
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.compat.horovod.adapters import reductions, session
from dpl.compat.horovod.adapters.handles import Call, Channel
from dpl.compat.horovod.adapters.reductions import ReduceOptions, check, check_group
from dpl.compat.horovod.adapters.session import RankSet
from dpl.errors import MismatchError, group_by_value, name_ranks

JOINED = "joined"  # the metadata of a rank that waits in join()
SPARSE = "hvd.sparse_allreduce"
NOT_WITH_JOINED_RANKS = frozenset(
    f"hvd.{kind}" for kind in ("allgather", "broadcast", "alltoall", "reducescatter")
)


def _bundle(
    scheduler: GroupScheduler,
    channel: Channel,
    group: Sequence[Tensor],
    parts: Sequence[Operation],
    options: ReduceOptions | None = None,
    problem: str = "",
) -> Call:
    """Runs dpl's operations, one for each tensor, as one. A `problem` fails it on all ranks."""

    def run(comm: Communicator, all_metadata: AllMetadata) -> tuple[Any, ...]:
        if JOINED in all_metadata:
            joined = [scheduler.ranks[rank] for rank in all_metadata[JOINED]]
            message = f"{header.kind} needs all ranks, but {name_ranks(joined)} called join()"
            raise MismatchError(message)
        if problem:
            raise MismatchError(problem)
        by_part = zip(*builders.by_rank(all_metadata), strict=True)
        results = tuple(
            part.run(comm, group_by_value(enumerate(own)))
            for part, own in zip(parts, by_part, strict=True)
        )
        if options is not None:
            for rows in results:
                options.after(rows, scheduler.size)
        return results

    columns = zip(*(part.header.details for part in parts), strict=True)
    details = {column[0][0]: tuple(value for _, value in column) for column in columns}
    if options is not None:
        del details["op"]  # the header shows Horovod's name for it
        details.update(options.details)
    dims = ("number of dims", tuple(tensor.dim() for tensor in group))
    header = channel.header(dims, *details.items())
    metadata = tuple(part.metadata for part in parts)
    return Call(scheduler, Collective(header, group[0], run, metadata))


def _lack_of_rows(channel: Channel, group: Sequence[Tensor]) -> str:
    if all(tensor.dim() for tensor in group):
        return ""
    return f"hvd.{channel.kind} works along dim 0, which a 0-dim tensor lacks; reshape it"


def single(call: Call) -> Call:
    """Makes a call on a group of one tensor return that tensor."""
    return call._replace(deliver=itemgetter(0))


def allgather(group: Sequence[Tensor], name: str | None, process_set: RankSet) -> Call:
    scheduler, channel = session.scheduler_of(process_set), Channel("allgather", name)
    check_group(group)
    parts = [builders.allgather(scheduler, channel, tensor) for tensor in group]
    return _bundle(scheduler, channel, group, parts, problem=_lack_of_rows(channel, group))


def broadcast_(tensor: Tensor, root_rank: int, name: str | None, process_set: RankSet) -> Call:
    scheduler, channel = session.scheduler_of(process_set), Channel("broadcast", name)
    root = session.index_of_root(root_rank, process_set)
    check(tensor, written=scheduler.rank != root)
    part = builders.broadcast(scheduler, channel, tensor, root)
    return single(_bundle(scheduler, channel, [tensor], [part]))


def alltoall(tensor: Tensor, splits: Any, name: str | None, process_set: RankSet) -> Call:
    scheduler, channel = session.scheduler_of(process_set), Channel("alltoall", name)
    check(tensor)
    if not tensor.dim():
        raise ValueError("hvd.alltoall cuts dim 0, which a 0-dim tensor lacks; reshape it")
    counts = _row_counts(splits, len(tensor), scheduler.size)
    part = builders.alltoall(scheduler, channel, tensor.detach()[: sum(counts)], counts)
    device = splits.device if isinstance(splits, Tensor) else "cpu"

    def deliver(results: tuple[tuple[Tensor, list[int]]]) -> tuple[Tensor, Tensor]:
        ((output, received),) = results
        return output, torch.tensor(received, dtype=torch.int32, device=device)

    return _bundle(scheduler, channel, [tensor], [part])._replace(deliver=deliver)


def _row_counts(splits: Sequence[int] | Tensor | None, rows: int, size: int) -> list[int]:
    if splits is None:
        if rows % size:
            raise ValueError(f"without splits, dim 0 ({rows}) must divide by the {size} ranks")
        return [rows // size] * size
    given = torch.as_tensor(splits)
    dtypes = (torch.int32,) if isinstance(splits, Tensor) else (torch.int32, torch.int64)
    if given.dtype not in dtypes or given.shape != (size,):
        raise ValueError(f"splits must be a list or an int32 tensor of {size} ints, not {splits}")
    counts: list[int] = given.tolist()
    if min(counts) < 0 or sum(counts) > rows:
        raise ValueError(f"splits must be row counts that add up to {rows} at most, not {counts}")
    return counts


def reducescatter(
    group: Sequence[Tensor], name: str | None, options: ReduceOptions, process_set: RankSet
) -> Call:
    scheduler, channel = session.scheduler_of(process_set), Channel("reducescatter", name)
    check_group(group)
    problem = _lack_of_rows(channel, group)
    if options.op not in ("Sum", "Average"):
        problem = f"hvd.reducescatter takes the ops Sum and Average, not {options.op}"
    parts = []
    for tensor in group:
        divides = not problem and options.reduction(tensor.dtype, scheduler.size).divisor != 1
        if options.prescale_factor != 1:
            options.before(tensor := reductions.copy_of(tensor))
        op = "mean" if divides else "sum"
        parts.append(builders.reduce_scatter(scheduler, channel, tensor, op))
    return _bundle(scheduler, channel, group, parts, options, problem)


def sparse_allreduce(scheduler: GroupScheduler, name: str | None, tensor: Tensor, op: str) -> Call:
    """Builds the call whose result holds all ranks' entries, uncoalesced."""
    if not (isinstance(tensor, Tensor) and tensor.is_sparse):
        raise ValueError("sparse_allreduce_async needs a sparse COO tensor")
    if op not in ("Sum", "Average"):
        raise ValueError(f"sparse_allreduce_async takes the ops Sum and Average, not {op}")

    def finish(total: SparseEntries) -> SparseEntries:
        reductions.scale(total.values, 1, scheduler.size if op == "Average" else 1)
        return total  # dense, so that the engine can hand it to the caller's stream

    details = (
        ("shape", tuple(tensor.shape)),
        ("sparse dims", tensor.sparse_dim()),
        ("dtype", tensor.dtype),
        ("device", tensor.device.type),
        ("op", op),
    )
    header = Channel("sparse_allreduce", name).header(*details)
    operation = builders.allreduce_sparse(header, SparseEntries.of(tensor)).then(finish)
    return Call(scheduler, operation, lambda total: total.to_tensor(tensor.shape))


def no_entries(
    shape: tuple[int, ...], dims: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return SparseEntries.empty(shape, dims, dtype, device).to_tensor(shape)


def add_no_entries(scheduler: GroupScheduler, header: Header) -> Operation:
    """Builds a joined rank's part in the other ranks' sparse all-reduce."""
    *_, shape, dims, dtype, _, op = (value for _, value in header.details)
    empty = no_entries(shape, dims, dtype, reductions.device_in(header))
    assert isinstance(header.channel, Channel)
    return sparse_allreduce(scheduler, header.channel.name, empty, op).operation
