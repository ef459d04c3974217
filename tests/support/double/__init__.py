"""A stand-in for a GPU and for libnccl, strict about all that CUDA leaves to chance.

    device.py     tensors on the device "sim:0", held in host memory
    ordering.py   streams and events; finds races, and memory that is freed too early
    guard.cpp     shows them to autograd and to futures
    process.py    the rules for threads, forks and graph capture
    runtime.py    what dpl uses of torch.cuda
    libnccl.*     the library that the real CuPy binding calls

It cannot show that real NCCL starts, computes or performs as it should, and copy.deepcopy of its
tensors crashes. Installing it is for good, so it gets processes of its own: see the set-ups "sim"
and "staged" in tests/support/ranks.py.
"""

import gc
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def build(folder):
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("the double of NCCL needs CuPy: pip install cupy-cuda12x")
    if not (shutil.which("cc") and shutil.which("c++")):
        pytest.skip("the double of NCCL needs compilers for C and C++")
    import torch

    if torch.version.cuda:
        pytest.skip("the double of NCCL needs torch's CPU build, as the others load the real one")
    here, of_torch = Path(__file__).parent, Path(torch.__file__).parent
    nccl = ["cc", here / "libnccl.c", "-Wl,-soname,libnccl.so.2", "-o", folder / "libnccl.so.2"]
    guard = ["c++", "-std=c++20", here / "guard.cpp", "-o", folder / "guard.so"]
    for prefix in (of_torch, sys.base_prefix):  # conda's torch keeps these with Python's
        guard += [f"-I{prefix}/include", f"-L{prefix}/lib"]
    for command in (nccl, [*guard, "-lc10"]):
        subprocess.run([*command, "-shared", "-fPIC"], check=True)


def install(folder):
    """In a rank, before dpl.init(). `folder` holds the libraries, and is the same for all ranks."""
    from dpl import _torch
    from dpl.comm import cuda
    from support.double import device, libnccl, process, runtime

    device.register(Path(folder, "guard.so"))
    libnccl.load(Path(folder))
    process.owner = os.getpid()
    cuda.api, cuda.DEVICE_TYPE = runtime, device.TYPE
    cuda.pinned_like, cuda.relax_capture_mode = runtime.pinned_like, runtime.relax_capture_mode
    _torch.raw_cuda_stream = lambda index: runtime.current_stream().cuda_stream
    _torch.current_cuda_device = None


def take_faults():
    """All that real hardware might have punished since the last call."""
    from support.double import ordering

    gc.collect()
    found, ordering.faults[:] = list(dict.fromkeys(ordering.faults)), []
    return found
