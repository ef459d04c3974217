"""Adasum: merges the ranks' tensors pairwise, up a binary tree.

Each rank takes one slice of every rank's tensors and works through the whole tree for it, so the
data crosses twice in all. Only the dot products are summed over the ranks at each level.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.builders import exchange_rows, gather_rows

_LEAST_SQUARED_NORM = torch.finfo(torch.float64).tiny ** 0.5


@torch.inference_mode()  # the only mode that may write to tensors of every kind
def merge(comm: Communicator, tensors: Sequence[Tensor], averaged: int) -> None:
    """Merges tensors of one device and dtype in place. Runs of `averaged` ranks average first."""
    size = comm.size
    widths = [-(-tensor.numel() // size) for tensor in tensors]
    if size == 1 or not any(widths):
        return
    padded = (
        torch.nn.functional.pad(tensor.view(-1), (0, size * width - tensor.numel()))
        for tensor, width in zip(tensors, widths, strict=True)
    )
    sent = torch.cat([t.view(size, w) for t, w in zip(padded, widths, strict=True)], dim=1)
    rows = exchange_rows(comm, sent, [1] * size, [1] * size)

    rows = rows.double().view(size // averaged, averaged, -1).mean(1)
    while len(rows) > 1:
        rows = _merge_pairs(comm, rows, widths)
    merged = gather_rows(comm, rows.to(sent.dtype), [1] * size)
    for tensor, columns in zip(tensors, merged.split(widths, dim=1), strict=True):
        tensor.view(-1).copy_(columns.reshape(-1)[: tensor.numel()])


def _merge_pairs(comm: Communicator, rows: Tensor, widths: list[int]) -> Tensor:
    pairs = [(part[0::2], part[1::2]) for part in rows.split(widths, dim=1)]
    dot = torch.linalg.vecdot
    products = torch.stack([torch.stack([dot(a, b), dot(a, a), dot(b, b)]) for a, b in pairs])
    comm.allreduce([products], Reduction())
    across, squares = products[:, :1], products[:, 1:]
    factors = torch.where(squares < _LEAST_SQUARED_NORM, 1.0, 1 - across / (2 * squares))
    merged = [
        a * of_a[:, None] + b * of_b[:, None]
        for (a, b), (of_a, of_b) in zip(pairs, factors, strict=True)
    ]
    return torch.cat(merged, dim=1)
