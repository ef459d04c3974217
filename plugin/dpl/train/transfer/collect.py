"""Brings each rank's value to the first rank alone, with its tensors in host memory."""

import io
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpl import messages
from dpl.comm import tensors
from dpl.comm.builders import by_rank
from dpl.train.replicas.inventory import is_plain
from dpl.train.transfer import buffers
from dpl.train.transfer.transfers import Transfers


def collect(transfers: Transfers, value: Any) -> Iterator[tuple[int, Any]]:
    """Collective: on the first rank it yields each rank and its value.

    All ranks must exhaust it. The tensors come one rank at a time, so the caller need not hold all.
    The first rank's own are not copied if they are on the CPU.
    """
    packer = _Packer(file := io.BytesIO())
    with transfers.together():
        packer.dump(value)
    own = packer.tensors
    layouts = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in own]
    packed = transfers.gather(messages.dumps((file.getvalue(), layouts)))
    for rank, length in enumerate(by_rank(transfers.compare(sum(t.nbytes for t in own)))):
        if transfers.rank:
            _stream(transfers, rank, length if rank else 0, own if rank == transfers.rank else [])
            continue
        skeleton, layouts = messages.loads(packed[rank])
        if rank == 0:
            held = [tensor.cpu() for tensor in own]
        else:
            held = [torch.empty_strided(*each[:2], dtype=each[2], device="cpu") for each in layouts]
            _stream(transfers, rank, length, held)
        yield rank, messages.Unpacker(skeleton, apart=held).load()


class _Packer(messages.Packer):
    """Keeps the plain tensors out of the message."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._places: dict[Hashable, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or value.requires_grad or not is_plain(value):
            return None
        value = tensors.dense(value.detach().resolve_conj().resolve_neg())
        # Tied weights are several tensors over one memory.
        memory = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
        if (place := self._places.setdefault(memory, len(self.tensors))) == len(self.tensors):
            self.tensors.append(value)
        return place


def _stream(transfers: Transfers, source: int, length: int, own: Sequence[Tensor]) -> None:
    """Copies the bytes of the source's tensors into those of the first rank, a buffer at a time."""
    rest = [tensors.flat(tensor).view(torch.uint8) for tensor in reversed(own) if tensor.numel()]
    buffer = buffers.new_buffer(min(length, buffers.BUFFER_BYTES))
    for begin in range(0, length, buffers.BUFFER_BYTES):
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
