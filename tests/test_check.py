"""dpl-run --check."""

import contextlib
import io
import os
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

import dpl
from dpl import _torch
from dpl.check import report, workload
from dpl.comm import cuda
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.gpu import nccl
from dpl.compat.torch_distributed.group import ProcessGroup
from dpl.compat.torch_distributed.work import Finished
from dpl.train.checkpoint import checkpointer
from dpl_launcher.runtime import hardware
from support.hosts import DPL_RUN
from support.modules import replacing_modules
from support.ranks import on_ranks

INTERFACES = ["torch.distributed", "dpl.save and dpl.load", "Checkpointer"]


def titles(status, output):
    return re.findall(rf"^  (.*): {status}$", output, re.MULTILINE)


def run_check():
    """Rank 0's status and output, on every rank."""
    dpl.shutdown()
    narrow = mock.patch.object(workload, "_WIDTH", 8)
    default = mock.patch.dict(os.environ, DPL_STRICT="")
    with contextlib.redirect_stdout(io.StringIO()) as output, narrow, default:
        status = report.main()
    dpl.init("mpi")
    return dpl.broadcast_object((status, output.getvalue()))


@pytest.mark.slow
def test_it_starts_two_ranks_and_says_what_it_chose():
    command, asked = [DPL_RUN, "--check", "--cpu"], os.environ | {"SLURM_GPUS_PER_TASK": "1"}
    job = subprocess.run(command, env=asked, capture_output=True, text=True, timeout=180)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "--gpus-per-node" in job.stdout  # the note on such an allocation
    for words in ("MPI: ", "Launcher: ", "0-1 on localhost", "Vector instructions:", "by --cpu"):
        assert words in job.stdout
    trials = ["CPU, shared memory", "CPU, MPI", *INTERFACES]
    assert titles("passed", job.stdout) == trials
    assert job.stdout.endswith("All is well.\n")


def test_it_takes_no_program():
    job = subprocess.run([DPL_RUN, "--check", "train.py"], capture_output=True, text=True)
    assert job.returncode != 0
    assert "takes no program" in job.stderr


@on_ranks("3-sim", "2-gpu")
def test_on_gpus_it_tries_nccl():
    status, output = run_check()
    assert status == 0, output
    assert "libnccl.so.2" in output and "against one process (GPU, NCCL):" in output
    assert titles("passed", output)[2:] == ["GPU, through host memory", "GPU, NCCL", *INTERFACES]


@pytest.mark.slow
@on_ranks("3-sim")
@pytest.mark.parametrize("fault", ["no CuPy", "wrong sums"])
def test_it_fails_with_the_remedy(fault):
    if fault == "no CuPy":
        broken, remedy = replacing_modules({"cupy": None}), "pip install cupy-cuda12x"
    else:
        broken, remedy = mock.patch.object(nccl.NcclBackend, "alltoall"), "ranks 0-2: alltoall"
    with broken:
        status, output = run_check()
    assert status == 1
    assert remedy in output.partition("Problems:")[2]


@on_ranks("2+1")
def test_across_hosts_it_notices_gpus_that_torch_cannot_use(tmp_path):
    gpus = [hardware.InstalledGpu("a", [])] * (dpl.rank() == 2)
    with mock.patch.object(hardware, "visible_gpus", return_value=gpus), contextlib.chdir(tmp_path):
        status, output = run_check()
    assert status == 1
    assert titles("passed", output)[2:] == INTERFACES and not any(tmp_path.iterdir())
    assert "within hosts and MPI between them: passed" in output
    assert "cannot use them:\n  n2: " in output.partition("Problems:")[2]


@on_ranks("2+1")
def test_hosts_that_share_no_folder_skip_the_checkpointer_alone(tmp_path):
    (own := tmp_path / f"host{dpl.rank() // 2}").mkdir(exist_ok=True)
    with contextlib.chdir(own):
        status, output = run_check()
    assert status == 0 and titles("passed", output)[2:] == INTERFACES[:2]
    assert re.search(r"Checkpointer: skipped, as .*host0 does not show on rank 2\. ", output)
    assert not any(own.iterdir())


def on_rank_1(patch):
    return patch if dpl.rank() == 1 else contextlib.nullcontext()


# Each breaks one trial, and gives that trial's title and words of its problem.
FAULTS = {
    "one rank cannot make a group": lambda: (
        on_rank_1(
            mock.patch.object(dist, "init_process_group", side_effect=KeyError("no backend"))
        ),
        "torch.distributed",
        "an error.\n  rank 1: KeyError: 'no backend' (at ",
    ),
    "a group sums nothing": lambda: (
        mock.patch.object(ProcessGroup, "allreduce", lambda _, tensors, *__: Finished(tensors)),
        "torch.distributed",
        "ranks 0, 1: all_reduce, the weights under DDP",
    ),
    "one rank cannot save": lambda: (
        on_rank_1(mock.patch.object(dpl, "save", side_effect=OSError("full"))),
        "dpl.save and dpl.load",
        "an error.\n  rank 1: OSError: full",
    ),
    "loading restores nothing": lambda: (
        mock.patch.object(checkpointer, "restore", return_value={"step": 1}),
        "Checkpointer",
        "ranks 0, 1: the weights after resuming",
    ),
}


@on_ranks("2-shm")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_interface_fails_alone_and_leaves_no_file(tmp_path, fault):
    broken, title, cause = FAULTS[fault]()
    with broken, mock.patch.object(tempfile, "tempdir", str(tmp_path)):
        status, output = run_check()
    assert (status, titles("FAILED", output), len(titles("passed", output))) == (1, [title], 4)
    assert cause in output.partition("Problems:")[2]
    assert [path.name for path in tmp_path.iterdir() if "torchinductor" not in path.name] == []


@on_ranks("2-shm")
def test_a_loader_worker_that_dies_of_the_fork_fails_each_backend():
    die = (lambda *_: os._exit(1)) if dpl.rank() == 1 else GroupScheduler.disown
    with mock.patch.object(GroupScheduler, "disown", die):
        status, output = run_check()
    assert status == 1
    assert output.count("rank 1: the batch of a forked loader worker") == 2


@on_ranks("2-shm")
@pytest.mark.parametrize("newest", [(2, 0), (99, 0)])
def test_a_torch_newer_than_any_tested_is_a_note(newest):
    with mock.patch.object(_torch, "NEWEST_TESTED", newest):
        status, output = run_check()
    assert status == 0
    assert ("newer than any that dpl was tested with" in output) == (newest == (2, 0))


@pytest.mark.slow
@on_ranks("3-sim")
@pytest.mark.parametrize("shared", [False, True])
def test_it_notes_ranks_that_cannot_see_each_others_gpus(shared):
    os.environ["DPL_SHARE_GPUS"] = "1"
    gpu = SimpleNamespace(name="GPU", uuid="a" if shared else str(dpl.rank()))
    with mock.patch.object(cuda.api, "get_device_properties", return_value=gpu):
        status, output = run_check()
    assert status == 0
    assert ("--gpus-per-node" in output) != shared
