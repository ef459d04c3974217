"""All that dpl takes from CUDA. Tests on a machine with no GPU replace these three names."""

import torch
from torch import cuda as api

__all__ = ["DEVICE_TYPE", "api", "pinned_like"]

DEVICE_TYPE = "cuda"


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
