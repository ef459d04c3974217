"""Tells the frameworks on torch.distributed what they do not learn from its process group."""

import os

import torch

from dpl.comm.job import JobInfo


def announce_job(job: JobInfo) -> None:
    """Without this, Accelerate and Hugging Face's Trainer would train alone in each process.

    They ignore the process group unless they find torchrun's variables, which `mp.spawn` and `srun`
    do not set. On a host without an accelerator they must also be told to use CPUs.
    """
    os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size))
    os.environ.setdefault("LOCAL_RANK", str(job.local_rank))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(job.local_size))
    if not torch.accelerator.is_available():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
