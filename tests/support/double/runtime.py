"""The part of torch.cuda that dpl uses. Each process sees one GPU of its own."""

import contextlib
import os
from types import SimpleNamespace

import torch

from support.double import ordering, process


def is_available():
    return True


def device_count():
    return 1


def get_device_properties(device):
    return SimpleNamespace(name="simulated GPU", uuid=f"sim-{os.environ.get('RANK', 0)}")


def set_device(device):
    assert device.index == 0
    process.call()
    process.thread.has_device = True


@contextlib.contextmanager
def device(device):
    earlier = process.thread.has_device
    set_device(SimpleNamespace(index=device) if isinstance(device, int) else device)
    try:
        yield
    finally:
        process.thread.has_device = earlier


def Stream(device=None, priority=0):
    return next(ordering.pool)


def Event():
    return ordering.Event()


def current_stream(device=None):
    process.call()
    return ordering.current_stream()


def set_stream(stream):
    process.thread.has_device = True
    ordering.guard.set_stream(stream.cuda_stream)


@contextlib.contextmanager
def stream(stream):
    if not process.is_on_own_device():
        ordering.faults.append(f"a context on GPU 0, whose stream is restored: {ordering.caller()}")
    earlier = current_stream()
    ordering.guard.set_stream(stream.cuda_stream)
    try:
        yield
    finally:
        ordering.guard.set_stream(earlier.cuda_stream)


def synchronize(device=None):
    for each in ordering.streams:
        each.synchronize()


def empty_cache():
    process.call()


def is_current_stream_capturing():
    return current_stream() in process.capturing


def CUDAGraph():
    return object()


@contextlib.contextmanager
def graph(cuda_graph):
    """In the global mode. The work runs at once, and cannot be replayed."""
    synchronize()
    with stream(side := Stream()):
        process.capturing.add(side)
        try:
            yield
        finally:
            process.capturing.remove(side)
            side.synchronize()


# What dpl takes from elsewhere than torch.cuda.


def pinned_like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def relax_capture_mode():
    process.thread.relaxed = True
