"""Copies what a rank will write to host memory, so that training can go on.

torch rounds each block of pinned memory up to a power of two, so a buffer for each tensor could pin
twice the checkpoint's size. The buffers are therefore cut from a few slabs of just such sizes, and
a tensor that does not fit the rest of a slab is divided between its rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpl.comm import cuda
from dpl.train.checkpoint.chunks import Chunk, Chunked
from dpl.train.checkpoint.folder_store.division import Item

_LEAST_SLAB_BYTES = 1 << 20
_ALIGNMENT_BYTES = 64


class _Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Staging:
    """Keeps its buffers for the next save, since fresh pages cost more than the copy itself."""

    def __init__(self) -> None:
        self._planned_for: object = None
        self._buffers: list[list[Tensor]] = []  # for each chunk, a buffer for each run of its rows

    def copy(self, portion: Sequence[Item]) -> list[Item]:
        """Overwrites what the last call returned."""
        chunked = [item.value for item in portion if isinstance(item.value, Chunked)]
        sources = [chunk.values for each in chunked for chunk in each.chunks]
        gpus = {source.device for source in sources if not source.is_cpu}
        forms = [_Form(source.shape, source.dtype) for source in sources]
        if self._planned_for != (forms, gpus):
            self._planned_for, self._buffers = None, []  # the old slabs go before the new ones come
            with torch.inference_mode(False):  # or a later save could not write to them
                self._buffers = _allocate(forms, pinned=bool(gpus))
            self._planned_for = forms, gpus
        buffers = iter(self._buffers)

        def staged(item: Item) -> Item:
            if not isinstance(item.value, Chunked):
                return item
            copies = [part for c in item.value.chunks for part in _copy_into(next(buffers), c)]
            return item._replace(value=item.value._replace(chunks=copies))

        items = list(map(staged, portion))
        for device in gpus:
            cuda.current_stream(device).synchronize()
        return items


def _copy_into(buffers: Sequence[Tensor], chunk: Chunk) -> Iterator[Chunk]:
    if len(buffers) == 1:
        yield Chunk(chunk.offsets, buffers[0].copy_(chunk.values, non_blocking=True))
        return
    row, *others = chunk.offsets
    for buffer, rows in zip(buffers, chunk.values.split(list(map(len, buffers))), strict=True):
        yield Chunk((row, *others), buffer.copy_(rows, non_blocking=True))
        row += len(rows)


def _allocate(forms: Sequence[_Form], pinned: bool) -> list[list[Tensor]]:
    slabs = _Slabs(sum(_aligned(form.nbytes) for form in forms), pinned)
    return [list(slabs.cut(form)) for form in forms]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT_BYTES


class _Slabs:
    """Hands out memory from slabs, each the largest power of two that what is left will fill."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        self._left, self._pinned = nbytes, pinned
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu").numpy()

    def cut(self, form: _Form) -> Iterator[Tensor]:
        """Yields buffers that together have the rows of such a tensor."""
        if not form.nbytes:
            yield torch.empty(form.shape, dtype=form.dtype, device="cpu")
            return
        rows = form.shape[0] if form.shape else 1
        row_bytes = form.nbytes // rows
        while rows:
            if len(self._room) < row_bytes:
                self._begin_slab(row_bytes)
            count = min(rows, len(self._room) // row_bytes)
            # Through NumPy it gets a storage of its own. torch's writer would copy a mere view.
            memory = torch.from_numpy(self._room[: count * row_bytes])
            yield memory.view(form.dtype).view((count, *form.shape[1:]) if form.shape else ())
            self._room = self._room[_aligned(len(memory)) :]
            self._left -= _aligned(len(memory))
            rows -= count

    def _begin_slab(self, row_bytes: int) -> None:
        filled = 1 << (max(self._left, _LEAST_SLAB_BYTES).bit_length() - 1)
        nbytes = max(filled, 1 << (row_bytes - 1).bit_length())
        slab = torch.empty(nbytes, dtype=torch.uint8, device="meta" if self._pinned else "cpu")
        self._room = (cuda.pinned_like(slab) if self._pinned else slab).numpy()
