"""Sends each rank the parts of the file's tensors that it asks for, a buffer at a time.

Rank 0 reads a piece once, however many ranks want it. So a replica is broadcast, a pipeline's stage
goes to that stage's ranks, and a shard to its owner.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl import messages
from dpl.comm import world
from dpl.train.checkpoint import sharded_tensors, stored, transfer
from dpl.train.checkpoint.reader import CheckpointFile
from dpl.train.checkpoint.stored import StoredTensor
from dpl.train.checkpoint.transfer import Transfers
from dpl.train.dtensors import is_dtensor, shard_of

_ALIGNMENT = 16  # the size of the widest dtype


class _Batch(NamedTuple):
    ranks: list[int]
    pieces: list[tuple[StoredTensor, int]]  # each with its place in the buffer
    length: int


class Fetcher:
    """Notes what this rank wants. The tensors have their values once `run` has returned."""

    def __init__(self, transfers: Transfers, file: CheckpointFile | None) -> None:
        self._transfers, self._file = transfers, file
        self._wanted: dict[StoredTensor, list[Tensor]] = defaultdict(list)
        self._made: dict[tuple[StoredTensor, torch.device], Tensor] = {}

    def fill(self, target: Tensor, source: StoredTensor | Tensor) -> None:
        """Overwrites a tensor with one of the same shape."""
        if isinstance(source, Tensor):
            target.detach().copy_(source.detach())
        elif source.numel():
            for piece, part in stored.pieces(source, target.detach(), transfer.BUFFER_BYTES):
                self._wanted[piece].append(part)

    def fill_own_part(self, label: str, target: Tensor, source: Any) -> None:
        """Does as `fill`, but takes a DTensor too."""
        if not is_dtensor(target):
            self.fill(target, source)
        elif shard_of(target).numel():
            box = sharded_tensors.box_of(target, label) or []
            self.fill(shard_of(target), sharded_tensors.within(source, box))

    def like(self, label: str, model: Tensor, source: Any) -> Tensor:
        """Returns a new tensor with the source's values, which is sharded as `model` is."""
        made = torch.empty_like(model.detach(), dtype=source.dtype)
        self.fill_own_part(label, made, source)
        return made

    def whole(self, leaf: Any, device: torch.device | str = "cpu") -> Any:
        """Returns a new tensor for a stored one, with its strides, and any other value as it is."""
        if not isinstance(leaf, StoredTensor):
            return leaf
        extent = leaf.extent()
        if (key := (extent, torch.device(device))) not in self._made:  # tied weights stay tied
            self._made[key] = torch.empty(extent.shape, dtype=extent.dtype, device=device)
            self.fill(self._made[key], extent)
        return leaf.as_saved(self._made[key].as_strided(leaf.shape, leaf.strides))

    def in_place_of(self, now: Any, leaf: Any) -> Any:
        """Does as `whole`, for a value that an object may keep as it comes.

        A tensor goes to the device of the one that it replaces. If there is none, it goes to this
        rank's device if it was saved from a GPU.
        """
        if isinstance(now, Tensor) and not now.is_meta:
            return leaf.to(now.device) if isinstance(leaf, Tensor) else self.whole(leaf, now.device)
        return self.whole(leaf, world.device() if getattr(leaf, "on_gpu", False) else "cpu")

    def run(self) -> None:
        """Collective."""
        transfers, wanted = self._transfers, self._wanted
        self._wanted, self._made = defaultdict(list), {}
        listing = messages.dumps(list(wanted))
        alike = transfers.compare(blake2b(listing).digest() if wanted else None)
        groups = [list(ranks) for digest, ranks in alike.items() if digest]
        if not groups:
            return
        speaks = any(ranks[0] == transfers.rank for ranks in groups)
        listings = transfers.gather(listing if speaks else b"")
        batches = _batches(groups, listings)
        buffer = transfer.new_buffer(transfer.BUFFER_BYTES)

        def read_next() -> _Batch | None:
            assert self._file is not None
            batch = next(batches, None)
            for piece, place in batch.pieces if batch else ():
                self._file.read(piece, buffer[place : place + piece.nbytes])
            return batch

        while batch := transfers.on_first(read_next):
            transfers.copy(buffer[: batch.length], 0, batch.ranks)
            for piece, place in batch.pieces if transfers.rank in batch.ranks else ():
                values = buffer[place : place + piece.nbytes].view(piece.dtype).view(piece.shape)
                for target in wanted[piece]:
                    target.copy_(values)


def _batches(groups: Sequence[list[int]], listings: Sequence[bytes]) -> Iterator[_Batch]:
    """Packs together the pieces that go to the same ranks. Each group's ranks want the same."""
    takers: dict[StoredTensor, list[int]] = defaultdict(list)
    for number, ranks in enumerate(groups):
        for piece in messages.loads(listings[ranks[0]]):
            takers[piece].append(number)
    by_takers: dict[tuple[int, ...], list[StoredTensor]] = defaultdict(list)
    for piece, numbers in takers.items():
        by_takers[tuple(numbers)].append(piece)
    for members, pieces in by_takers.items():
        ranks = sorted(rank for number in members for rank in groups[number])
        placed: list[tuple[StoredTensor, int]] = []
        end = 0
        for piece in pieces:
            place = end + -end % _ALIGNMENT
            if place + piece.nbytes > transfer.BUFFER_BYTES:
                yield _Batch(ranks, placed, end)
                placed, place = [], 0
            placed.append((piece, place))
            end = place + piece.nbytes
        yield _Batch(ranks, placed, end)
