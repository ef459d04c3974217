"""The host memory through which tensors pass, a few MiB at a time."""

import torch
from torch import Tensor

BUFFER_BYTES = 4 << 20  # the most bytes of tensors that one transfer holds


def new_buffer(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")
