"""Describes the parts of a tensor that a rank holds, as boxes within the whole tensor."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.replicas.inventory import is_plain

Shape = tuple[int, ...]
Ranks = range | tuple[int, ...]


class Chunk(NamedTuple):
    offsets: Shape
    values: Tensor


class Chunked(NamedTuple):
    shape: Shape  # of the whole tensor
    chunks: list[Chunk]


def can_chunk(value: Any) -> bool:
    """Other tensors, such as sparse ones, are stored whole, as plain values are."""
    if isinstance(value, Tensor):
        return is_plain(value) or is_dtensor(value)
    return isinstance(value, Chunked)


def of(value: Tensor | Chunked, label: str = "a tensor") -> Chunked:
    """The chunks lie in the tensor's own memory."""
    if isinstance(value, Chunked):
        return value
    offsets = _shard_offsets(value, label) if is_dtensor(value) else (0,) * value.ndim
    values = shard_of(value).detach()
    if offsets is None or (value.numel() and not values.numel()):
        return Chunked(tuple(value.shape), [])
    return Chunked(tuple(value.shape), [Chunk(offsets, values)])


def within(whole: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    if tuple(sizes) == whole.shape:
        return whole
    return whole[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


def is_finite(tensor: Tensor) -> bool:
    """True if this rank's shard has no NaN or infinity. It makes no copy."""
    values = shard_of(tensor).detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    # torch cannot take the extremes of 8-bit floats.
    if not (is_plain(values) and values.numel() and values.itemsize > 1):
        return True
    return all(map(math.isfinite, values.aminmax()))


def _shard_offsets(tensor: Any, label: str) -> Shape | None:
    """Returns where this rank's shard begins, or None if the rank is outside the mesh."""
    mesh, placements, shard = tensor.device_mesh, tensor.placements, shard_of(tensor)
    if any(each.is_partial() for each in placements):
        raise ValueError(
            f"{label} is a DTensor placed as {placements}, whose parts are not reduced yet. "
            "Redistribute it to Replicate or Shard first"
        )
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    if not is_plain(shard):
        raise ValueError(
            f"{label} is a DTensor whose shard is no plain tensor with values, but a "
            f"{type(shard).__name__} on {shard.device}"
        )
    offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
    cuts = [n for n, each in enumerate(placements) if not each.is_replicate()]
    # FSDP over tensor parallelism cuts last, although it comes first in the mesh. Its
    # `split_factor` is the number of parts that there were by then.
    factors = {n: getattr(placements[n], "split_factor", 1) for n in cuts}
    for n in sorted(cuts, key=factors.__getitem__):
        dim = placements[n].dim
        later = [mesh.size(m) for m in cuts if m > n and placements[m].dim == dim]
        if factors[n] not in (1, math.prod(later)):
            break
        length = -(-sizes[dim] // mesh.size(n))
        skipped = min(sizes[dim], length * coordinate[n])
        offsets[dim], sizes[dim] = offsets[dim] + skipped, min(length, sizes[dim] - skipped)
    else:
        if tuple(sizes) == shard.shape or not (math.prod(sizes) or shard.numel()):
            return tuple(offsets)
    raise ValueError(
        f"{label} is a DTensor of shape {tuple(tensor.shape)} placed as {placements}, and dpl "
        f"cannot tell where its shard of shape {tuple(shard.shape)} belongs. Take its full_tensor()"
    )


class Sharding(NamedTuple):
    sets: tuple[Ranks, ...]  # for each shard of a DTensor, the ranks that hold it
    own: int | None  # this rank's shard; None outside the mesh


class Shardings:
    """Works out each layout once, since a large model has many tensors and few layouts."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._known: dict[Any, Sharding] = {}

    def of(self, tensor: Any) -> Sharding:
        copies = tuple(dim for dim, each in enumerate(tensor.placements) if each.is_replicate())
        if (layout := (tensor.device_mesh, copies)) not in self._known:
            grid = tensor.device_mesh.mesh
            cut = [dim for dim in range(grid.ndim) if dim not in copies]
            by_shard = grid.permute(*cut, *copies)[None].flatten(0, len(cut))
            sets = tuple(compact(sorted(each.flatten().tolist())) for each in by_shard)
            own = next((n for n, each in enumerate(sets) if self._rank in each), None)
            self._known[layout] = Sharding(sets, own)
        return self._known[layout]


def compact(ranks: Sequence[int]) -> Ranks:
    """Gives a range where it can, so that not every entry lists a large job's ranks."""
    run = range(ranks[0], ranks[-1] + 1)
    return run if tuple(run) == tuple(ranks) else tuple(ranks)


def of_range(like: Tensor, begin: int, values: Tensor) -> list[Chunk]:
    """Views a flat run of a dense tensor's elements, in memory order from `begin`, as chunks."""
    order = sorted(range(like.ndim), key=lambda dim: -like.stride()[dim])
    back = [order.index(dim) for dim in range(like.ndim)]
    found = list(boxes([like.shape[dim] for dim in order], begin, begin + len(values)))
    runs = values.split([math.prod(sizes) for _, sizes in found])
    return [
        Chunk(tuple(offsets[place] for place in back), run.view(sizes).permute(back))
        for (offsets, sizes), run in zip(found, runs, strict=True)
    ]


def boxes(shape: Sequence[int], begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Covers a range of row-major positions, in order: yields each box's offsets and sizes."""
    if not shape:
        yield from [((), ())] * (end - begin)
        return
    row = math.prod(shape[1:])
    while begin < end:
        index, inside = divmod(begin, row)
        if not inside and (rows := (end - begin) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            begin += rows * row
        else:
            length = min(row - inside, end - begin)
            for offsets, sizes in boxes(shape[1:], inside, inside + length):
                yield (index, *offsets), (1, *sizes)
            begin += length
