"""Takes sums and norms of DTensors over their shards, through their mesh's own process groups."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpl import messages


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # without it there is none
    return module is not None and isinstance(tensor, module.DTensor)


def shard_of(tensor: Any) -> Tensor:
    """Returns this rank's part of a DTensor, in the same memory; or a plain tensor itself."""
    if not is_dtensor(tensor):
        plain: Tensor = tensor
        return plain
    with torch.no_grad():
        local: Tensor = tensor.to_local()
    return local


def by_layout(tensors: Sequence[Any]) -> dict[tuple[Any, tuple[int, ...]], list[int]]:
    """Groups DTensors' positions by their mesh, and by its dimensions along which they are cut.

    Along the others, every rank holds the same values, which count once.
    """
    grouped = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if any(placement.is_partial() for placement in tensor.placements):
            raise TypeError(
                f"a DTensor placed as {tensor.placements} holds unreduced parts, which have no "
                "norm. Redistribute it to Replicate or Shard first"
            )
        cut = (dim for dim, each in enumerate(tensor.placements) if not each.is_replicate())
        grouped[tensor.device_mesh, tuple(cut)].append(index)
    return grouped


def sum_over_shards(values: Tensor, mesh: Any, dims: Sequence[int]) -> Tensor:
    """Collective over those dimensions of the mesh."""
    total = values.to(mesh.device_type, copy=True)  # gradients may be offloaded to the CPU
    for dim in dims:
        dist.all_reduce(total, group=mesh.get_group(dim))
    return total.to(values.device)


def gather_over_shards(value: Tensor, mesh: Any, dims: Sequence[int]) -> Tensor:
    """Returns every shard's value. It goes by sums, as NCCL's min and max need not keep a NaN."""
    for dim in dims:
        slots = value.new_zeros(mesh.size(dim), *value.shape)
        slots[mesh.get_local_rank(dim)] = value
        value = sum_over_shards(slots, mesh, [dim])
    return value.flatten()


def gather_values(mesh: Any, dim: int, value: Any) -> dict[int, Any]:
    """Collective over one dimension of the mesh: returns a small value of each, by global rank."""
    own = torch.tensor(list(messages.dumps(value)), dtype=torch.int32, device="cpu")
    lengths = gather_over_shards(own.new_tensor(len(own)), mesh, [dim]).tolist()
    padded = torch.nn.functional.pad(own, (0, max(lengths) - len(own)))
    rows = gather_over_shards(padded, mesh, [dim]).view(len(lengths), -1).tolist()
    ranks = dist.get_process_group_ranks(mesh.get_group(dim))
    return {
        rank: messages.loads(bytes(row[:length]))
        for rank, row, length in zip(ranks, rows, lengths, strict=True)
    }


def replicated_shards(
    named: Sequence[tuple[str, Tensor]],
) -> Iterator[tuple[Any, int, list[tuple[str, Tensor]]]]:
    """Yields a mesh, a dimension of it, and this rank's shards that are equal along that."""
    for (mesh, cut), members in by_layout([tensor for _, tensor in named]).items():
        shards = [(named[index][0], shard_of(named[index][1])) for index in members]
        for dim in range(mesh.ndim):
            if dim not in cut and mesh.size(dim) > 1:
                yield mesh, dim, shards
