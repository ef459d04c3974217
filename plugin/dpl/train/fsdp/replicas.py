"""Keeps equal the shards that several ranks hold, as the replicas of hybrid sharding (HSDP) do."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from dpl.comm.engine.call_site import call_site
from dpl.errors import MismatchError, group_by_value, name_ranks, outvoted
from dpl.train import dtensors
from dpl.train.replicas import checksums
from dpl.train.replicas.inventory import Named, is_plain


def _by_replicas(named: Named) -> Iterator[tuple[Any, int, Named]]:
    """Yields a mesh, a dimension of it, and the shards that are equal along that dimension."""
    for (mesh, cut), members in dtensors.by_layout([tensor for _, tensor in named]).items():
        shards = [(named[index][0], dtensors.shard_of(named[index][1])) for index in members]
        for dim in range(mesh.ndim):
            if dim not in cut and mesh.size(dim) > 1:
                yield mesh, dim, [each for each in shards if is_plain(each[1])]


@torch.no_grad()
def copy_first(named: Named) -> None:
    """Collective: gives each shard the values of its first replica."""
    for mesh, dim, shards in _by_replicas(named):
        for _, shard in shards:
            values = shard.to(mesh.device_type).contiguous()
            dist.broadcast(values, group=mesh.get_group(dim), group_src=0)
            shard.copy_(values)


def compare(named: Named) -> None:
    """Collective: raises on the replicas of a trained shard that differs between them."""
    found, named = None, [each for each in named if each[1].requires_grad]
    for mesh, dim, shards in _by_replicas(named):
        own = [checksum % (1 << 62) for checksum in checksums.of_each([s for _, s in shards])]
        everyones = dtensors.gather_over_shards(torch.tensor(own, device="cpu"), mesh, [dim])
        ranks = dist.get_process_group_ranks(mesh.get_group(dim))
        by_shard = everyones.view(len(ranks), len(shards)).T.tolist()
        for (name, _), sums in zip(shards, by_shard, strict=True):
            found = found or _drift_of(name, ranks, sums)
    if found:
        raise found


def _drift_of(name: str, ranks: Sequence[int], sums: Sequence[int]) -> MismatchError | None:
    if not (odd := outvoted(group_by_value(zip(ranks, sums, strict=True)).values())):
        return None
    return MismatchError(
        f"the replicas have drifted apart: at {call_site()}, the shard of {name} that "
        f"{name_ranks(ranks)} hold differs on {name_ranks(odd)}. Change weights alike on all.",
        odd,
    )
