"""Mocks of CUDA and NCCL under torch's real CUDA build: see docs/mock-gpus.md.

    build          compiles each folder of src/ into a library
    src/cudart     the runtime: devices, memory, streams and events, graphs, launches
    src/nccl       NCCL, through shared memory
    src/values     computes each operator on the CPU, in its stream's turn
    src/driver     the little that is needed of libcuda, and in src/cublas, of cuBLAS
    tools          what scripts/mock-gpus puts on PATH and PYTHONPATH

The functions here work only in a process under scripts/mock-gpus.
"""

import contextlib
import ctypes
import json


def _runtime():
    return ctypes.CDLL("libcudart.so.13")


def counts():
    """This process's calls so far, by kind, such as "kernel", "sync" and "nccl call"."""
    read = _runtime().cuda_mock_counts
    read.restype = ctypes.c_char_p
    return json.loads(read())


@contextlib.contextmanager
def setting(variable, value):
    """Changes CUDA_MOCK_IGNORE_WAITS, CUDA_MOCK_LAG_DEFAULT or CUDA_MOCK_LAG_OTHERS for a while."""
    earlier = _runtime().cuda_mock_set(variable.encode(), value)
    if earlier < 0:
        raise ValueError(f"{variable} cannot be changed in a running process")
    try:
        yield
    finally:
        _runtime().cuda_mock_set(variable.encode(), earlier)
