"""Does arithmetic on counts, which are plain numbers or else tensors that stay on their GPU."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from dpl.comm import world
from dpl.train.gradients.pending_scale import Scalar, is_same


def on_device(counts: Sequence[Scalar]) -> Tensor:
    if (device := world.device()).type == "cpu":
        return torch.tensor(list(map(float, counts)), dtype=torch.float64, device=device)
    if all(isinstance(count, Tensor) and count.device == device for count in counts):
        return torch.stack(cast(list[Tensor], counts)).double()
    # A copy from the host would wait for the GPU, which a fill does not.
    filled = torch.zeros(len(counts), dtype=torch.float64, device=device)
    for place, count in enumerate(counts):
        if isinstance(count, Tensor) or count:
            filled[place].fill_(count)
    return filled


def plain_if_on_cpu(count: Tensor | float) -> Scalar:
    """Plain numbers cost less, where reading them costs no wait."""
    return float(count) if not isinstance(count, Tensor) or count.is_cpu else count.double()


def dot(first: Sequence[Scalar], second: Sequence[Scalar]) -> Scalar:
    """Adds up the products. A factor that is the number 0 or 1 costs no kernel."""
    total: Scalar = 0.0
    for a, b in zip(first, second, strict=True):
        if not (is_same(a, 0) or is_same(b, 0)):
            product = a if is_same(b, 1) else a * b
            total = product if is_same(total, 0) else total + product
    return total


def scaled_part(factor: Scalar, part: Scalar, total: Scalar) -> Scalar:
    """Returns `factor * part / total`, or 0 where the total is 0 and nothing is left to weight."""
    if isinstance(total, Tensor):  # this takes half the kernels that `unless_zero` would
        return (factor / total).nan_to_num_(math.nan, 0, 0) * part
    return factor * float(part) / total if total else 0.0


def unless_zero(count: Scalar, otherwise: float) -> Scalar:
    """Replaces a count of 0."""
    if isinstance(count, Tensor):
        return torch.where(count == 0, otherwise, count)
    return count or otherwise
