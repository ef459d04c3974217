"""Seconds for one all-reduce of an ordinary float32 tensor, called from Python.

dpl-run -np 2 allreduce_time.py
"""

import ctypes
from collections.abc import Callable
from functools import partial

import timing
import torch
import torch.distributed

import dpl

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}


def contenders(length: int) -> dict[str, Callable[[], object]]:
    from mpi4py import MPI  # only after dpl.init(), which chooses the library

    # Zeros stay finite however often they are summed; filling them maps their pages.
    tensor, copy = (torch.empty(length // 4, device=dpl.device()).fill_(0) for _ in range(2))
    peers: dict[str, Callable[[], object]] = {
        "dpl": partial(dpl.allreduce, tensor),
        torch.distributed.get_backend(): partial(torch.distributed.all_reduce, tensor),
    }
    if tensor.is_cpu:
        peers["mpi4py"] = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, tensor)
        # The default argument keeps `copy` alive, which its address alone would not.
        peers["memcpy"] = lambda to=copy: ctypes.memmove(to.data_ptr(), tensor.data_ptr(), length)
    return peers


def main() -> None:
    dpl.init()
    timing.start_torch_distributed()
    timing.publish(
        {label: timing.medians(contenders(length), 11, 0.05) for label, length in SIZES.items()}
    )


if __name__ == "__main__":
    main()
