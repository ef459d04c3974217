"""Copies what a rank will write to host memory, so that training can go on."""

from typing import Any

import torch
from torch import Tensor

from dpl.comm import cuda
from dpl.train.checkpointer.chunks import Chunk, Chunked
from dpl.train.checkpointer.division import Item, Portion


class Staging:
    """Keeps its buffers for the next save, since fresh pages cost more than the copy itself."""

    def __init__(self) -> None:
        self._buffers: dict[Any, Tensor] = {}

    def copy(self, portion: Portion) -> Portion:
        """Overwrites what the last call returned."""
        sources = {
            _key(item, chunk): chunk.values
            for item in portion.items
            if isinstance(item.value, Chunked)
            for chunk in item.value.chunks
        }
        buffers = self._buffers = {k: v for k, v in self._buffers.items() if k in sources}
        with torch.inference_mode(False):  # or a later save could not write to a new buffer
            for key, source in sources.items():
                if key not in buffers:
                    buffers[key] = _on_host_like(source)
                buffers[key].copy_(source, non_blocking=True)
        for device in {source.device for source in sources.values() if not source.is_cpu}:
            cuda.current_stream(device).synchronize()

        def staged(item: Item) -> Item:
            if not isinstance(item.value, Chunked):
                return item
            copies = [c._replace(values=buffers[_key(item, c)]) for c in item.value.chunks]
            return item._replace(value=item.value._replace(chunks=copies))

        return portion._replace(items=list(map(staged, portion.items)))


def _key(item: Item, chunk: Chunk) -> Any:
    return item.places[0], chunk.offsets, chunk.values.shape, chunk.values.dtype


def _on_host_like(source: Tensor) -> Tensor:
    if source.is_cpu:
        return torch.empty(source.shape, dtype=source.dtype, device="cpu")
    return cuda.pinned_like(source)
