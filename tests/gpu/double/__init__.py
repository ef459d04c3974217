"""A stand-in for a GPU and for libnccl, strict about all that CUDA leaves to chance.

    device.py     tensors on the device "sim:0", held in host memory
    ordering.py   streams and events; finds races, and memory that is freed too early
    runtime.py    what dpl uses of torch.cuda
    libnccl.*     the library that the real CuPy binding calls

It cannot show that real NCCL starts, computes or performs as it should. Installing it is for good,
so it gets processes of its own: see the set-ups "sim" and "staged" in tests/ranks.py.
"""

import gc
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest


def build(folder):
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("the double of NCCL needs CuPy: pip install cupy-cuda12x")
    if shutil.which("cc") is None:
        pytest.skip("the double of NCCL needs a C compiler")
    import torch

    if torch.version.cuda:
        pytest.skip("the double of NCCL needs torch's CPU build, as the others load the real one")
    source = Path(__file__).with_name("libnccl.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"]
    subprocess.run(["cc", *flags, source, "-o", folder / "libnccl.so.2"], check=True)


def install(folder):
    """In a rank, before dpl.init(). `folder` holds the library, and is the same for all ranks."""
    from dpl.comm import cuda
    from gpu.double import device, libnccl, runtime

    device.register()
    libnccl.load(Path(folder))
    cuda.api, cuda.DEVICE_TYPE, cuda.pinned_like = runtime, device.TYPE, runtime.pinned_like


def take_faults():
    """All that real hardware might have punished since the last call."""
    from gpu.double import ordering

    gc.collect()
    found, ordering.faults[:] = list(dict.fromkeys(ordering.faults)), []
    return found
