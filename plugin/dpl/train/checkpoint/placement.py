"""Makes room for stored tensors: on the right device, sharded or whole, and as they were saved."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dpl.comm import world
from dpl.train.checkpoint import chunks, regions
from dpl.train.checkpoint.chunks import Chunk
from dpl.train.checkpoint.stored import Checkpoint, StoredTensor
from dpl.train.dtensors import is_dtensor
from dpl.train.transfer.transfers import Transfers


class Placement:
    """The tensors that it returns within a `stage` have their values once that has ended."""

    def __init__(self, transfers: Transfers, checkpoint: Checkpoint) -> None:
        self._transfers, self._checkpoint = transfers, checkpoint
        self._wanted: list[tuple[Chunk, StoredTensor]] = []
        self._made: dict[Hashable, Tensor] = {}

    @contextmanager
    def stage(self) -> Iterator[None]:
        """Collective. If the block fails on one rank, it raises on all."""
        with self._transfers.together():
            yield
        wanted, self._wanted, self._made = self._wanted, [], {}
        self._checkpoint.read(wanted)

    def fill_chunk(self, chunk: Chunk, saved: StoredTensor) -> None:
        if isinstance(saved.source, Tensor):
            box = chunks.within(saved.source.detach(), chunk.offsets, chunk.values.shape)
            chunk.values.copy_(box)
        elif chunk.values.numel():
            self._wanted.append((chunk, saved))

    def fill(self, target: Tensor, saved: StoredTensor) -> Tensor:
        """Overwrites a tensor of the saved shape, or this rank's shard of one."""
        for chunk in chunks.of(target).chunks:
            self.fill_chunk(chunk, saved)
        return target

    def like(self, model: Tensor, saved: StoredTensor) -> Tensor:
        """Returns a new tensor that is laid out and sharded as `model` is."""
        return self.fill(torch.empty_like(model.detach(), dtype=saved.dtype), saved)

    def whole(self, saved: Any, device: torch.device | str = "cpu", ties: bool = True) -> Any:
        """Returns a new tensor for a stored one, and any other value as it is.

        With `ties`, tensors that were one when they were saved are one again.
        """
        if not isinstance(saved, StoredTensor):
            return saved
        if isinstance(saved.source, Tensor):
            return saved.source.to(device, copy=not ties)
        assert saved.shape is not None
        strides = saved.strides or regions.row_major(saved.shape)
        if (key := (*saved[:4], str(device))) not in self._made or not ties:
            made = torch.empty_strided(saved.shape, strides, dtype=saved.dtype, device=device)
            # An expanded tensor has one element along such a dimension.
            sizes = [
                n if stride else min(n, 1) for n, stride in zip(saved.shape, strides, strict=True)
            ]
            origin = (0,) * made.ndim
            self.fill_chunk(Chunk(origin, chunks.within(made, origin, sizes)), saved)
            self._made[key] = made
        values = self._made[key].detach()
        tensor = nn.Parameter(values, False) if saved.is_parameter else values
        vars(tensor).update(saved.attributes or {})
        return tensor.requires_grad_(saved.requires_grad)

    def in_place_of(self, now: Any, saved: Any) -> Any:
        """Does as `whole`, for a value that an object may keep as it comes.

        A tensor goes to the device of the one that it replaces, and is sharded like that. If there
        is none, it goes to this rank's device if it was saved from a GPU.
        """
        if not isinstance(saved, StoredTensor):
            return saved
        if is_dtensor(now) and saved.shape == now.shape:
            return self.like(now, saved)
        if isinstance(now, Tensor) and not now.is_meta:
            return self.whole(saved, now.device)
        return self.whole(saved, world.device() if saved.on_gpu else "cpu")
