"""All that dpl takes from CUDA. Tests on a machine with no GPU replace the first four names."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import cuda as api

from dpl import _torch

__all__ = ["DEVICE_TYPE", "api", "pinned_like", "relax_capture_mode"]

DEVICE_TYPE = "cuda"
_RELAXED_CAPTURE_MODE = 2  # as in cuda.h
_UNCHANGED = nullcontext()
_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def relax_capture_mode() -> None:
    """Lets this thread query events and allocate while another thread captures a CUDA graph.

    In the default mode those calls would fail, and invalidate the capture. torch has no binding.
    """
    if torch.version.cuda:  # torch's builds for ROCm have the same interface, and another driver
        mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
        ctypes.cdll["libcuda.so.1"].cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def prepare_thread(device: torch.device) -> None:
    """Selects the GPU on one of dpl's own threads, since a new thread starts on GPU 0."""
    api.set_device(device)
    relax_capture_mode()


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` current for a block. Usually it already is, and torch's way is slow."""
    current = _torch.current_cuda_device
    return _UNCHANGED if current and current() == device.index else api.device(device.index)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the current stream, always as one object. torch's call makes a new one, slowly."""
    raw = _torch.raw_cuda_stream
    index = device.index
    key = index, raw(index) if raw else api.current_stream(device).cuda_stream
    if key not in _streams:
        _streams[key] = api.current_stream(device)
    return _streams[key]


def stream_numbers(device: torch.device) -> Callable[[], int]:
    """Returns the quickest call that tells this thread's current stream from any other."""
    if raw := _torch.raw_cuda_stream:
        return partial(raw, device.index)
    return lambda: current_stream(device).cuda_stream


def never_free(value: object) -> None:
    """Keeps an object alive for good. In a forked child, a destructor that calls CUDA aborts."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
