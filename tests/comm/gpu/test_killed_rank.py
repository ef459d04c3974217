"""A rank that is killed ends the job, even while the others wait for it on the GPU."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import ranks
from support.hosts import DPL_RUN

PROGRAM = """
import os, signal, sys, torch, dpl
from dpl.comm.gpu import nccl, reservation, staged

folder, hardware, backend = sys.argv[1:]
if hardware == "sim":
    from support import double
    double.install(folder)
dpl.init(backend)
model = torch.nn.Linear(4, 4).to(dpl.device())
optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
for step in range(4):
    if step == 3:
        print("trained", os.getpid())
        dpl.barrier()
    if step == 3 and dpl.rank() == 1:
        # By then the ranks have matched the call, so the others queue a transfer that cannot end.
        for kind in (nccl.NcclBackend, staged.StagedBackend):
            kind.allreduce = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        reservation.Reservation.launch = kind.allreduce
    model(torch.ones(2, 4, device=dpl.device())).sum().backward()
    optimizer.step()
    model.bias.sum().item()
dpl.barrier()
print("went on")
"""


@pytest.mark.parametrize("setup", ranks.as_parameters(*ranks.ON_GPUS))
@pytest.mark.slow
def test_the_job_ends_names_the_rank_and_leaves_no_process(setup, jobs, tmp_path):
    count, hardware, backend = jobs.resolve(setup)
    launch = [DPL_RUN, jobs.prepare(hardware, tmp_path), "-np", count, "--timeout", "100"]
    command = [*launch, sys.executable, "-c", PROGRAM, tmp_path, hardware, backend]
    tests = Path(ranks.__file__).parents[1]
    job = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=150)
    assert job.returncode == 128 + signal.SIGKILL, job.stdout + job.stderr
    assert f"rank 1 on {os.uname().nodename} was killed by SIGKILL" in job.stderr
    assert "went on" not in job.stdout
    pids = [int(line.split()[1]) for line in job.stdout.splitlines() if line.startswith("trained")]
    assert len(pids) == int(count)
    assert not any(map(psutil.pid_exists, pids))


SLOW_TO_DIE = """
import ctypes, os, signal, threading, dpl

dpl.init()
dpl.barrier()
if dpl.rank() == 1:
    libc = ctypes.CDLL(None)
    os.kill(agent := os.getppid(), signal.SIGSTOP)
    threading.Timer(1.5, os.kill, (agent, signal.SIGCONT)).start()
    threading.Timer(4, libc._exit, (7,)).start()
    libc.pthread_exit(None)
dpl.barrier()
"""


@pytest.mark.slow
def test_a_rank_that_is_slow_to_die_is_reported_with_its_own_status():
    """Its main thread ends long before the process does, as while CUDA is torn down.

    Its agent is slow to answer too, as on a busy host.
    """
    command = [DPL_RUN, "--cpu", "-np", "2", "--timeout", "100", sys.executable, "-c", SLOW_TO_DIE]
    job = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert job.returncode == 7, job.stderr
    assert f"rank 1 on {os.uname().nodename} exited with status 7" in job.stderr
