"""Run in the new environment: prints the versions and the GPUs that torch finds, as JSON."""

import json
import platform
import re
from importlib import metadata

import torch

_PACKAGES = re.compile(r"dpl|numpy|cupy.*|nvidia.nccl.*|triton|mpich|mpi4py|pytest|scikit.learn")

if __name__ == "__main__":
    names = {each.name or "" for each in metadata.distributions()}
    versions = {
        "System": platform.platform(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "torch's CUDA": torch.version.cuda,
    }
    versions |= {
        name: metadata.version(name) for name in sorted(names) if _PACKAGES.fullmatch(name)
    }
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_name(number) for number in range(count)]
    print(json.dumps({"versions": versions, "cuda": torch.version.cuda, "gpus": gpus}))
