"""Adapts torch.distributed's collectives to the shared builders.

They write to tensors that the caller gives. As with Gloo and NCCL, the ranks must agree on the
number of elements, not on the shape.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from dpl.comm import builders, tensors
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.compat.torch_distributed.rank_order import RankOrder
from dpl.compat.torch_distributed.reduce_ops import ReduceOp

Tensors = Sequence[Tensor]


def sizes(parts: Tensors) -> list[int]:
    return [part.numel() for part in parts]


def _flat(tensor: Tensor, written: bool = False) -> Tensor:
    """Returns the values in row-major order, in the tensor's own memory if it has them so."""
    tensors.check(tensor, written)
    values = tensors.plain(tensor)
    return values if values.dim() == 1 else values.detach().view(-1)


def _joined(parts: Tensors) -> Tensor:
    return _flat(parts[0]) if len(parts) == 1 else torch.cat([_flat(p).detach() for p in parts])


def _store(outputs: Tensors, values: Tensor) -> None:
    """Copies the values into the outputs, one after another, unless they lie there already."""
    for out, part in zip(outputs, values.split(sizes(outputs)) if outputs else (), strict=True):
        if part.data_ptr() != out.data_ptr():
            tensors.write_back(out, part.view(out.shape))


def _check_outputs(outputs: Tensors, like: Tensor) -> None:
    for out in outputs:
        tensors.check(out, written=True)
        if (out.dtype, out.device) != (like.dtype, like.device):
            raise ValueError(
                f"the tensors of one call must be alike, but one is {out.dtype} on {out.device} "
                f"and another {like.dtype} on {like.device}"
            )


def _room_for(outputs: Tensors, like: Tensor) -> Tensor:
    """Returns a flat tensor to receive into: the only output's own memory, if that will do."""
    _check_outputs(outputs, like)
    if len(outputs) == 1:
        return _flat(outputs[0])
    return like.new_empty(sum(sizes(outputs)))


class Exchanges:
    """Builds the operations of one process group, or of one direction between two ranks.

    Roots, counts and lists of tensors are in the group's order of ranks.
    """

    def __init__(self, scheduler: GroupScheduler, channel: Hashable, order: RankOrder) -> None:
        self._scheduler, self._channel, self._order = scheduler, channel, order
        self._rank, self._size = order.group_rank(scheduler.rank), scheduler.size

    def _global(self, rank: int) -> int:
        return self._scheduler.ranks[self._order.index(rank)]

    def _header(self, kind: str, like: Tensor, **details: object) -> Header:
        alike = ("dtype", like.dtype), ("device", like.device.type)
        return Header(self._channel, kind, (*details.items(), *alike))

    def all_reduce(self, parts: Tensors, op: ReduceOp) -> Operation:
        first = parts[0]
        if first.is_sparse and len(parts) == 1:
            return self._sparse_sum(first, op)
        group, name = (self._scheduler, self._channel), op.engines_own(first.dtype)
        if name and len(parts) == 1 and tensors.plain(first) is first:
            return builders.Allreduce(*group, _flat(first), name, "all_reduce")
        _check_outputs(parts, first)
        values = op.before(_joined(parts))
        if name:
            return builders.Allreduce(
                *group, values, name, "all_reduce", lambda _, total: _store(parts, total)
            )
        header = self._header("all_reduce", values, elements=len(values), op=op.name)
        if op.is_bitwise:
            gather = builders.allgather_rows(header, values[None], [1] * self._size)
            return gather.then(lambda rows: _store(parts, op.fold(rows)))
        how = op.reduction(values.dtype, self._size)
        total = builders.Collective(header, values, lambda comm, _: comm.allreduce([values], how))
        return total.then(lambda _: _store(parts, op.after(values, self._size)))

    def _sparse_sum(self, tensor: Tensor, op: ReduceOp) -> Operation:
        if op.name != "SUM":
            raise NotImplementedError(
                f"the dpl backend has no ReduceOp.{op.name} for sparse tensors"
            )
        shape, own = tuple(tensor.shape), builders.SparseEntries.of(tensor.detach().coalesce())

        def finish(total: builders.SparseEntries) -> builders.SparseEntries:
            tensors.write_back(tensor, total.to_tensor(shape).coalesce())
            return builders.SparseEntries.of(tensor)  # new memory, which must leave as the result

        header = self._header("all_reduce", tensor, shape=shape, sparse_dims=tensor.sparse_dim())
        return builders.allreduce_sparse(header, own).then(finish)

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Operation:
        """Reduces into the root's tensor, and leaves the other ranks' as they are."""
        outputs = [tensor] if self._rank == root else []
        return self._reduce("reduce", outputs, _flat(tensor), self._all_for(root, tensor), op)

    def reduce_scatter(self, out: Tensor, inputs: Tensors, op: ReduceOp) -> Operation:
        counts = self.counts_in(inputs, out, "reduce_scatter", "input")
        return self._reduce("reduce_scatter", [out], _joined(inputs), counts, op)

    def _reduce(
        self, kind: str, outputs: Tensors, source: Tensor, counts: list[int], op: ReduceOp
    ) -> Operation:
        _check_outputs(outputs, source)
        source, size = self._order.to_engine(op.before(source), counts), self._size
        shape, counts = (size, counts[self._rank]), self._order.counts(counts)
        header = self._header(kind, source, elements=tuple(counts), op=op.name)
        # Into a new tensor, since an output may be a part of the source.
        if op.is_bitwise:
            exchange = builders.alltoall_rows(self._scheduler, header, source, counts)
            return exchange.then(lambda got: _store(outputs, op.fold(got[0].view(shape))))
        how = op.reduction(source.dtype, size)
        scatter = builders.reduce_scatter_rows(self._scheduler, header, source, counts, how)
        return scatter.then(lambda total: _store(outputs, op.after(total, size)))

    def all_gather(self, outputs: Tensors, own: Tensor) -> Operation:
        counts = self.counts_in(outputs, own, "all_gather", "output")
        values, whole = _flat(own), _room_for(outputs, own)
        header = self._header("all_gather", own, elements=tuple(counts))
        gather = builders.allgather_rows(header, values, self._order.counts(counts), whole)
        return gather.then(lambda _: _store(outputs, self._order.from_engine(whole, counts)))

    def broadcast(self, tensor: Tensor, root: int, kind: str = "broadcast") -> Operation:
        outputs = [] if self._rank == root else [tensor]
        values = _flat(tensor, written=bool(outputs))
        header = self._header(kind, tensor, elements=len(values), src=self._global(root))
        return builders.broadcast_values(header, values, self._order.index(root)).then(
            lambda _: _store(outputs, values)
        )

    def gather(self, parts: Tensors, counts: list[int], own: Tensor, root: int) -> Operation:
        received, sent = counts or [0] * self._size, self._all_for(root, own)
        return self.all_to_all(parts, received, [own], sent, "gather", dst=self._global(root))

    def scatter(self, own: Tensor, parts: Tensors, root: int) -> Operation:
        received, sent = self._all_for(root, own), sizes(parts) or [0] * self._size
        return self.all_to_all([own], received, parts, sent, "scatter", src=self._global(root))

    def all_to_all(
        self,
        outputs: Tensors,
        received: list[int],
        inputs: Tensors,
        sent: list[int],
        kind: str = "all_to_all",
        **details: int,
    ) -> Operation:
        """Sends the next `sent[r]` elements to each rank r, and takes `received[r]` from it."""
        if not len(received) == len(sent) == self._size:
            raise ValueError(f"{kind} needs a part for each of {self._size} ranks")
        order = self._order
        source = order.to_engine(_joined(inputs) if inputs else outputs[0].new_empty(0), sent)
        whole = _room_for(outputs, source)
        if whole.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
            whole = torch.empty_like(whole)
        header = self._header(kind, source, **details)
        exchange = builders.alltoall_rows(
            self._scheduler, header, source, order.counts(sent), order.counts(received), whole
        )
        return exchange.then(lambda _: _store(outputs, order.from_engine(whole, received)))

    def _all_for(self, root: int, tensor: Tensor) -> list[int]:
        self._order.index(root)  # raises for a rank that is no member
        return [tensor.numel() * (rank == root) for rank in range(self._size)]

    def counts_in(self, many: Tensors, own: Tensor, kind: str, role: str) -> list[int]:
        """Counts each rank's elements in `many`: a tensor for each rank, or one for them all."""
        counts = sizes(many)
        if counts == [own.numel() * self._size]:
            return [own.numel()] * self._size
        if len(counts) != self._size or counts[self._rank] != own.numel():
            raise ValueError(
                f"the {role} of {kind} must have a part for each of {self._size} ranks, and "
                f"{own.numel()} elements in this rank's; its tensors have {counts}"
            )
        return counts
