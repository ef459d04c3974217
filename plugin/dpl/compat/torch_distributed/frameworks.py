"""Tells the frameworks on torch.distributed what they do not learn from its process group."""

import os

import torch


def announce_cpu_job() -> None:
    """Without this, Accelerate and Hugging Face's Trainer would train alone in each process.

    On a host without an accelerator they ignore the process group, unless told to use CPUs.
    """
    if not torch.accelerator.is_available():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
