"""The part of torch.cuda that dpl uses. Each process sees one GPU of its own."""

import contextlib
import os
from types import SimpleNamespace

import torch

from gpu.double import ordering


def is_available():
    return True


def device_count():
    return 1


def get_device_properties(device):
    return SimpleNamespace(name="simulated GPU", uuid=f"sim-{os.environ.get('RANK', 0)}")


def set_device(device):
    assert device.index == 0


def device(device):
    assert device.index == 0
    return contextlib.nullcontext()


def Stream(device=None, priority=0):
    return next(ordering.pool)


def current_stream(device=None):
    return ordering.current.stream


@contextlib.contextmanager
def stream(stream):
    earlier, ordering.current.stream = ordering.current.stream, stream
    try:
        yield
    finally:
        ordering.current.stream = earlier


def pinned_like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
