"""Finds where a DTensor's shard lies in the whole tensor, and joins the shards on rank 0."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dpl.errors import DplError
from dpl.train.checkpoint import nested
from dpl.train.checkpoint.collect import collect
from dpl.train.checkpoint.stored import Source
from dpl.train.checkpoint.transfer import Transfers
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.replicas.inventory import is_plain

Box = list[tuple[int, int]]  # a start and a length in each dimension


def box_of(tensor: Any, label: str) -> Box | None:
    """Returns the part of the whole that this rank holds, or None if it is outside the mesh."""
    mesh, placements, shard = tensor.device_mesh, tensor.placements, shard_of(tensor)
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    if any(each.is_partial() for each in placements):
        raise ValueError(
            f"{label} is a DTensor placed as {placements}, whose parts are not reduced yet. "
            "Redistribute it to Replicate or Shard first"
        )
    if not is_plain(shard):
        raise ValueError(
            f"{label} is a DTensor whose shard is no plain tensor with values, but a "
            f"{type(shard).__name__} on {shard.device}"
        )
    box = [(0, length) for length in tensor.shape]
    cuts = [n for n, each in enumerate(placements) if not each.is_replicate()]
    # FSDP over tensor parallelism cuts last, although it comes first in the mesh. Its
    # `split_factor` is the number of parts that there were by then.
    factors = {n: getattr(placements[n], "split_factor", 1) for n in cuts}
    for n in sorted(cuts, key=factors.__getitem__):
        dim = placements[n].dim
        later = [mesh.size(m) for m in cuts if m > n and placements[m].dim == dim]
        if factors[n] not in (1, math.prod(later)):
            break
        start, length = box[dim]
        chunk = -(-length // mesh.size(n))
        skipped = min(length, chunk * coordinate[n])
        box[dim] = start + skipped, min(chunk, length - skipped)
    else:
        lengths = tuple(length for _, length in box)
        if lengths == shard.shape or not (math.prod(lengths) or shard.numel()):
            return box
    raise ValueError(
        f"{label} is a DTensor of shape {tuple(tensor.shape)} placed as {placements}, and dpl "
        f"cannot tell where its shard of shape {tuple(shard.shape)} belongs. Take its full_tensor()"
    )


def within(whole: Source, box: Box) -> Source:
    for dim, (start, length) in enumerate(box):
        whole = whole.narrow(dim, start, length)
    return whole


def found_in(state: Any) -> list[tuple[nested.Keys, Any]]:
    """Lists the DTensors in an order that all ranks share, whatever that of their dicts."""
    found = [(keys, leaf) for keys, leaf in nested.leaves(state) if is_dtensor(leaf)]
    return sorted(
        found, key=lambda each: [(0, k) if isinstance(k, int) else (1, str(k)) for k in each[0]]
    )


def joined(transfers: Transfers, name: str, first: Any, state_of: Callable[[], Any]) -> Any:
    """Collective: returns rank 0's state, `first`, with a whole tensor for each of its DTensors.

    If there are any, the other ranks take their shards from `state_of()`.
    """
    found = found_in(first)
    kinds = transfers.on_first(lambda: [_kind(*each) for each in found])
    if not kinds:
        return first

    def own_shards() -> list[tuple[int, Box, Tensor]]:
        own = found_in(state_of()) if transfers.rank else found
        # Ranks outside the meshes of rank 0 hold replicas, or other models altogether.
        wanted = [n for n, kind in enumerate(kinds) if transfers.rank in kind[-1]]
        meshes = {kinds[n][-1] for n in wanted}
        own = [each for each in own if _ranks_of(each[1]) in meshes]
        if [_kind(*each) for each in own] != [kinds[n] for n in wanted]:
            raise ValueError(f"{name!r} holds other DTensors than on rank 0")
        return [
            (number, box, shard_of(tensor).detach())
            for number, (keys, tensor) in zip(wanted, own, strict=True)
            if (box := box_of(tensor, nested.describe(name, keys))) is not None
            and _is_first_replica(tensor)
            and shard_of(tensor).numel()
        ]

    shards = transfers.on_each(own_shards)
    wholes = _empty_wholes([tensor for _, tensor in found])
    filled: Counter[int] = Counter()
    for _, theirs in collect(transfers, shards):
        for number, box, shard in theirs:
            within(wholes[number], box).copy_(shard)
            filled[number] += shard.numel()

    def check() -> None:
        for number, (keys, tensor) in enumerate(found):
            if filled[number] != tensor.numel():
                raise DplError(
                    f"cannot gather {nested.describe(name, keys)}: its shards do not make up the "
                    "whole. torch.distributed and dpl must number the ranks alike"
                )

    transfers.on_first(check)
    by_keys = {keys: whole for (keys, _), whole in zip(found, wholes, strict=True)}
    return nested.map_leaves(by_keys.get, first)


def _ranks_of(tensor: Any) -> range | tuple[int, ...]:
    """Gives a range where it can, so that not every tensor lists a large job's ranks."""
    ranks = sorted(tensor.device_mesh.mesh.flatten().tolist())
    run = range(ranks[0], ranks[-1] + 1)
    return run if len(run) == len(ranks) else tuple(ranks)


def _kind(keys: nested.Keys, tensor: Any) -> tuple[Any, ...]:
    # Not the numbers among the keys, which local parameters shift in an optimizer's state.
    names = tuple(key for key in keys if isinstance(key, str))
    return names, tuple(tensor.shape), tensor.dtype, repr(tensor.placements), _ranks_of(tensor)


def _is_first_replica(tensor: Any) -> bool:
    dims = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and index for placement, index in dims)


def _empty_wholes(tensors: list[Any]) -> list[Tensor]:
    """Tied weights get one, so that the file holds them once."""
    made: dict[Any, Tensor] = {}
    wholes = []
    for number, tensor in enumerate(tensors):
        shard = shard_of(tensor)
        memory = (shard.data_ptr(), shard.stride()) if shard.numel() else number
        if (key := (memory, _kind((), tensor))) not in made:
            made[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        wholes.append(made[key])
    return wholes


def replicated(like: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns an empty DTensor on the same mesh, of which every rank holds all."""
    values = shard_of(like).new_empty(shape)
    made: Tensor = type(like).from_local(values, like.device_mesh)
    return made
