"""Has glibc keep freed memory for reuse, in ranks for which no dpl-run has arranged that.

Otherwise a rank that trains on the CPU faults in all its gradients and activations at every step.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # as in malloc.h
_USERS_OWN = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")


def keep_heap() -> None:
    chosen = any(name in os.environ for name in _USERS_OWN)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def give_back() -> None:
    """Returns freed memory to the system. glibc may not reuse it for aligned blocks of its size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
