"""NCCL's abort ends a kernel that waits for a peer, and a stuck GPU cannot keep a job alive."""

import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch

import dpl
from dpl.comm.gpu.nccl import NcclBackend
from support.hosts import DPL_RUN
from support.ranks import on_ranks


def add_ones():
    return dpl.allreduce(torch.ones(1, device=dpl.device())).item()


@on_ranks("2-gpu")
def test_an_abort_frees_the_gpu_for_a_new_communicator():
    assert add_ones() == 2
    if dpl.rank() == 1:  # it raises once the call has matched, so rank 0's kernel is on its own
        never_launching = mock.patch.object(NcclBackend, "allreduce", side_effect=MemoryError)
        with never_launching, pytest.raises(MemoryError):
            add_ones()
    else:
        with pytest.raises(dpl.PeerError, match="rank 1"):
            add_ones()
            dpl.barrier()
    dpl.shutdown()
    dpl.init("nccl")
    assert add_ones() == 2


STUCK_GPU = """
import os, torch, dpl

def add_ones(cycles):
    ones = torch.ones(1, device=dpl.device())
    torch.cuda._sleep(cycles)
    return dpl.allreduce(ones).item()

dpl.init("nccl")
add_ones(1)  # starts NCCL, and loads each kernel
print("connected", os.getpid(), flush=True)
add_ones(10**12 if dpl.rank() == 1 else 1)  # rank 1's transfer is behind minutes of other work
print("freed", dpl.rank(), flush=True)
dpl.barrier()
print("went on", flush=True)
"""


@pytest.mark.slow
@pytest.mark.real_gpus
def test_a_rank_whose_gpu_is_stuck_ends_the_job_at_the_deadline(jobs, tmp_path):
    launch = [DPL_RUN, jobs.prepare("gpu", tmp_path), "-np", "2", "--timeout", "100"]
    command = [*launch, "--stall-timeout", "20", sys.executable, "-c", STUCK_GPU]
    job = subprocess.run(command, capture_output=True, text=True, timeout=150)
    output = job.stdout + job.stderr
    assert job.returncode == 1, output
    assert "the transfer did not end within 20 s" in job.stderr, output
    assert "freed 0" in job.stdout and "went on" not in job.stdout, output
    pids = [int(line.split()[1]) for line in job.stdout.splitlines() if "connected" in line]
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))
