"""Tells by what factor a rank's passes may grow before its memory runs out."""

import contextlib
import resource
from pathlib import Path

import psutil
import torch

from dpl.comm import cuda, world

_USABLE = 0.9  # the rest is for fragmentation
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def headroom(device: torch.device) -> float:
    """It errs low, by taking all memory to grow with a pass, although the weights do not."""
    return _USABLE * (_on_gpu(device) if device.type == "cuda" else _on_host())


def _on_gpu(device: torch.device) -> float:
    free, total = cuda.api.mem_get_info(device)
    allowed = total * cuda.api.get_per_process_memory_fraction(device)
    capacity = min(free + cuda.api.memory_reserved(device), allowed)
    return capacity / max(cuda.api.max_memory_allocated(device), 1)


def _on_host() -> float:
    now, ranks = psutil.Process().memory_info(), world.local_size()
    peak = max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, now.rss)
    factors = [(now.rss + psutil.virtual_memory().available / ranks) / peak]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # it may be missing, or say "max"
            factors.append(int(Path(path).read_text()) / ranks / peak)
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        factors.append(addresses / (now.vms + peak - now.rss))
    return float(min(factors))
