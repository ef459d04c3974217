"""Takes checksums, by which ranks compare tensors without sending them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpl.comm import _native, kernels, tensors

# By a tensor's name: its dtype and kind of device, and its checksum, which depends on both.
Checksums = dict[str, tuple[str, int]]


def of_each(values: Sequence[Tensor]) -> list[int]:
    """Returns a checksum of each tensor. On a GPU it waits for the device, so it runs rarely."""
    on_cpu = iter(kernels.checksums([tensors.plain(t) for t in values if t.is_cpu]))
    sums = [_device_checksum(t) for t in values if not t.is_cpu]
    elsewhere = iter(torch.stack([s.to(sums[0].device) for s in sums]).tolist() if sums else ())
    return [next(on_cpu if tensor.is_cpu else elsewhere) for tensor in values]


def _device_checksum(tensor: Tensor) -> Tensor:
    """Sums 64-bit words where it can, since CUDA copies a tensor to sum it in a wider type."""
    data = tensors.flat(tensors.plain(tensor)).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    if not (rest := len(data) % 8):
        return data.view(torch.int64).sum()
    return data[:-rest].view(torch.int64).sum() + data[-rest:].sum()


def of_all(values: Sequence[Tensor]) -> int:
    return hash(tuple(of_each(values)))


def of_sample(values: list[Any]) -> int | None:
    """Hashes a few bytes of each tensor that is on the CPU. It is cheap enough for every step."""
    return _native.sample_of(values)


def by_name(named: Sequence[tuple[str, Tensor]]) -> Checksums:
    sums = of_each([tensor for _, tensor in named])
    return {
        name: (f"{t.dtype} {t.device.type}", checksum)
        for (name, t), checksum in zip(named, sums, strict=True)
    }
