"""Reduces a tensor of any size to a few numbers, so that the logs need no copy of the gradients.

Each element is added to one of the numbers with a random sign, as in a count sketch. That is
linear, and keeps lengths to within about 5%. So the distance between two sketches is that between
their tensors, and a factor between the tensors is kept exactly.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

_WIDTH, _ROWS = 251, 1024  # a prime, so that no column of a matrix falls on one number


def sketch(*tensors: Tensor, combine: Callable[..., np.ndarray] = np.asarray) -> list[float]:
    """Sketches a tensor, or an elementwise function of several, a piece at a time."""
    total, generator = np.zeros(_WIDTH), np.random.default_rng(1)
    flat = [(torch.view_as_real(t) if t.is_complex() else t).reshape(-1) for t in tensors]
    with np.errstate(all="ignore"):
        for pieces in zip(*(each.split(_WIDTH * _ROWS) for each in flat), strict=True):
            values = combine(*(piece.cpu().double().numpy() for piece in pieces))
            rows = np.pad(values, (0, -len(values) % _WIDTH)).reshape(-1, _WIDTH)
            row_signs = generator.choice([-1.0, 1.0], len(rows))
            total += np.einsum("i,ij,ij->j", row_signs, _signs()[: len(rows)], rows)
    return list(map(float, total[: len(flat[0])]))


@cache
def _signs() -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], (_ROWS, _WIDTH))
