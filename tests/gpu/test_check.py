"""dpl-run --check."""

import contextlib
import io
import subprocess
import sys
from unittest import mock

import pytest

import dpl
from dpl import check
from dpl.comm import nccl
from dpl_launcher.hardware import Gpu
from hosts import DPL_RUN
from ranks import on_ranks


def run_check():
    """Rank 0's status and output, on every rank."""
    dpl.shutdown()
    with contextlib.redirect_stdout(io.StringIO()) as output, mock.patch.object(check, "_WIDTH", 8):
        status = check.main()
    dpl.init("mpi")
    return dpl.broadcast_object((status, output.getvalue()))


def test_it_starts_two_ranks_and_says_what_it_chose():
    job = subprocess.run([DPL_RUN, "--check", "--cpu"], capture_output=True, text=True, timeout=180)
    assert job.returncode == 0, job.stdout + job.stderr
    for words in ("MPI: ", "Launcher: ", "0-1 on localhost", "Vector instructions:", "by --cpu"):
        assert words in job.stdout
    assert job.stdout.endswith("  CPU, shared memory: passed\n  CPU, MPI: passed\nAll is well.\n")


def test_it_takes_no_program():
    job = subprocess.run([DPL_RUN, "--check", "train.py"], capture_output=True, text=True)
    assert job.returncode != 0
    assert "takes no program" in job.stderr


@on_ranks("3-sim", "2-gpu")
def test_on_gpus_it_tries_nccl():
    status, output = run_check()
    assert status == 0, output
    for words in ("libnccl.so.2", "GPU, through host memory: passed", "GPU, NCCL: passed"):
        assert words in output


@on_ranks("3-sim")
@pytest.mark.parametrize("fault", ["no CuPy", "wrong sums"])
def test_it_fails_with_the_remedy(fault):
    if fault == "no CuPy":
        broken, remedy = mock.patch.dict(sys.modules, cupy=None), "pip install cupy-cuda12x"
    else:
        broken, remedy = mock.patch.object(nccl.NcclBackend, "alltoall"), "ranks 0-2: alltoall"
    with broken:
        status, output = run_check()
    assert status == 1
    assert remedy in output.partition("Problems:")[2]


@on_ranks("2+1")
def test_across_hosts_it_notices_gpus_that_torch_cannot_use():
    with mock.patch.object(check, "visible_gpus", lambda _: [Gpu("a", [])] * (dpl.rank() == 2)):
        status, output = run_check()
    assert status == 1
    assert "within hosts and MPI between them: passed" in output
    assert "rank 2: the host has GPUs" in output
