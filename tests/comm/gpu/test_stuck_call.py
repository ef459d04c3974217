"""A lost transfer ends the job by its deadline, even if a stuck call of CUDA holds the GIL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.hosts import DPL_RUN
from support.torchrun import torchrun_commands

PROGRAM = """
import ctypes, sys, torch, dpl
from dpl.comm.gpu import watchdog
from support import double
from support.double import libnccl, ordering

def stuck(*_):
    ctypes.PyDLL(None).pause()  # with the GIL

watchdog._ALARM_LAG_SECONDS = 1
double.install(sys.argv[1])
dpl.init("nccl")
dpl.allreduce(torch.ones(1, device=dpl.device())).item()
libnccl.mute = True
total = dpl.allreduce(torch.ones(1, device=dpl.device()))
if sys.argv[2] == "script":
    stuck()
ordering.Event.query = stuck
total.item()
"""

SUSPENDED = """
import ctypes, os, signal, subprocess
from dpl.comm import _native

_native.set_alarm(1, 1, b"rang")
subprocess.Popen(["sh", "-c", f"sleep 2; kill -CONT {os.getpid()}"])
os.kill(os.getpid(), signal.SIGSTOP)
ctypes.PyDLL(None).usleep(200_000)
os.write(1, b"went on, and ")
ctypes.PyDLL(None).pause()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "thread"), [("dpl-run", "watchdog"), ("torchrun", "script")])
def test_the_job_ends_and_names_the_transfer(launcher, thread, jobs, tmp_path):
    (script := tmp_path / "stuck.py").write_text(PROGRAM)
    option, program = jobs.prepare("sim", tmp_path), [str(script), str(tmp_path), thread]
    command = [DPL_RUN, option, "-np", "2", *program]
    if launcher == "torchrun":
        (command,) = torchrun_commands([2], program, None)
    variables = os.environ | {
        "DPL_STALL_TIMEOUT": "5",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    job = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=150)
    assert job.returncode == 1
    assert "StallError: the transfer did not end within 5 s in allreduce(" in job.stderr
    assert "stuck.py:13" in job.stderr and "could not abort it" in job.stderr


@pytest.mark.slow
def test_the_alarm_leaves_out_the_time_for_which_the_job_is_suspended():
    job = subprocess.run([sys.executable, "-c", SUSPENDED], capture_output=True, timeout=100)
    assert (job.returncode, job.stdout) == (1, b"went on, and rang")
