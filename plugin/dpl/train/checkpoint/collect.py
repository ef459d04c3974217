"""Brings each rank's value to the first rank alone, with its tensors in host memory."""

import io
import pickle
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from dpl.comm import tensors
from dpl.comm.builders import by_rank
from dpl.train.checkpoint import transfer
from dpl.train.checkpoint.transfer import Transfers
from dpl.train.replicas.inventory import is_plain


def collect(transfers: Transfers, value: Any) -> Iterator[tuple[int, Any]]:
    """Collective: on the first rank it yields each rank and a copy of its value.

    All ranks must exhaust it. The tensors come one rank at a time, so the caller need not hold all.
    """
    packer = _Packer(file := io.BytesIO())
    transfers.on_each(lambda: packer.dump(value))
    pickles = transfers.gather(file.getvalue())
    lengths = by_rank(transfers.compare(sum(tensor.nbytes for tensor in packer.tensors)))
    for rank, length in enumerate(lengths):
        sources, targets = packer.tensors if rank == transfers.rank else [], []
        if pickles:
            unpacker = _Unpacker(io.BytesIO(pickles[rank]))
            theirs, targets = unpacker.load(), unpacker.tensors
        if rank:
            _stream(transfers, rank, length, sources or targets)
        elif pickles:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        if pickles:
            yield rank, theirs


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the layout of each plain tensor, and keeps its values apart."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._places: dict[Hashable, int] = {}
        self._seen: list[Tensor] = []  # held, so that no other tensor gets one's address

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or not is_plain(value):
            return None
        self._seen.append(value)
        value = tensors.dense(value.detach().resolve_conj().resolve_neg())
        layout = tuple(value.shape), value.stride(), value.dtype
        # Tied weights are several tensors over one memory.
        place = self._places.setdefault((value.device, value.data_ptr(), layout), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(value)
        return place, *layout


class _Unpacker(pickle.Unpickler):
    """Makes an empty tensor for each one that was kept apart."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, pid: Any) -> Any:
        place, shape, strides, dtype = pid
        if place == len(self.tensors):
            self.tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
        return self.tensors[place]


def _stream(transfers: Transfers, source: int, length: int, own: Sequence[Tensor]) -> None:
    """Copies the bytes of the source's tensors into those of the first rank, a buffer at a time."""
    rest = [tensors.flat(tensor).view(torch.uint8) for tensor in reversed(own) if tensor.numel()]
    buffer = transfer.new_buffer(min(length, transfer.BUFFER_BYTES))
    for begin in range(0, length, transfer.BUFFER_BYTES):
        used = buffer[: length - begin]
        parts = _take(rest, len(used))
        slots = used.split([len(part) for part in parts]) if parts else ()
        for slot, part in zip(slots, parts, strict=True) if transfers.rank else ():
            slot.copy_(part)
        transfers.copy(used, source, [0])
        for slot, part in () if transfers.rank else zip(slots, parts, strict=True):
            part.copy_(slot)


def _take(stack: list[Tensor], length: int) -> list[Tensor]:
    taken = []
    while stack and length:
        if len(top := stack.pop()) > length:
            stack.append(top[length:])
        taken.append(top[:length])
        length -= len(taken[-1])
    return taken
