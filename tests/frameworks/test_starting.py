"""The frameworks train as one process, whatever starts them, and go on after a failure."""

import json
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from support.hosts import DPL_RUN
from support.torchrun import free_port

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
ALL = "trainer", "backend", "lightning"


def test_under_plain_python(local, runs):
    cases = "trainer", "lightning", "backend"
    runs.check(local.spawn([sys.executable, *runs.program(1, *cases)]), 1, *cases)


def test_lightning_starts_the_ranks_itself(local, runs):
    case = "lightning_starts_them"
    runs.check(local.spawn([sys.executable, *runs.program(2, case)]), 2, case)


def test_under_accelerate_launch(local, runs):
    """It runs torchrun. On CPUs, Accelerate makes a group on Gloo before dpl's Trainer is made."""
    # Without --multi_gpu it starts one process, even on CPUs and whatever --num_processes says.
    options = "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"
    command = [BIN / "accelerate", "launch", *options, *runs.program(2, "on_gloo", *ALL)]
    runs.check(local.spawn(command, {"HF_HOME": str(local.folder)}), 2, *ALL)  # no saved options


@pytest.mark.release
def test_under_torchrun(local, runs):
    torchrun = BIN / "torchrun", "--nproc-per-node=2", f"--master-port={free_port()}"
    runs.check(local.spawn([*torchrun, *runs.program(2, *ALL[::-1])]), 2, *ALL)


def test_after_multiprocessing_has_started_the_ranks(local, runs):
    cases = "backend", "trainer"
    runs.check(local.spawn([sys.executable, *runs.program(2, "spawn", *cases)]), 2, *cases)


@pytest.mark.parametrize(
    ("nodes", "launcher"),
    [
        (2, ["srun", "python"]),
        pytest.param(2, ["srun", "--mpi=pmi2", "python"], marks=pytest.mark.release),
        # Both ranks inherit the SLURM_PROCID of the batch script.
        pytest.param(1, [DPL_RUN], marks=pytest.mark.release),
    ],
    ids=["srun", "srun-pmi2", "dpl-run"],
)
def test_in_a_slurm_batch_script(slurm, runs, nodes, launcher):
    command = shlex.join(map(str, [*launcher, *runs.program(2, *ALL)]))
    script = slurm.write("job.sh", f"#!/bin/sh\n{command}\necho $? >status\n")
    options = f"--nodes={nodes}", f"--ntasks-per-node={2 // nodes}", "--output=log"
    slurm.slurm("sbatch", *options, script).finish()
    # sbatch --wait would notice the end up to 32 seconds late.
    wait = "until [ -s status ]; do sleep 0.1; done; cat log; exit $(cat status)"
    runs.check(slurm.spawn(["sh", "-c", wait]), 2, *ALL)


def test_a_killed_and_then_preempted_trainer_goes_on_from_its_last_step(local, runs):
    job = local.start("-np", 2, "--max-restarts", 1, *runs.program(2, "troubled"))
    job.wait_for("begins at step 2", 2).wait_for("waits for SIGTERM", 2)
    assert "Saved step=2" in job.err
    job.send_signal(signal.SIGTERM)
    # The ranks end the step under way, unless the signal has come before they began to wait.
    saved = re.search(r"Saved step=([45]) ", runs.finish(job, status=128 + signal.SIGTERM).err)[1]

    job = runs.check(local.start("-np", 1, *runs.program(1, "troubled")), 1, "troubled")
    assert f"begins at step {saved}" in job.out
    assert sorted(path.name for path in (runs.folder / "troubled").iterdir()) == [
        f"checkpoint-{step}" for step in (2, saved, 6)
    ]


def test_a_killed_and_then_preempted_lightning_job_goes_on_from_its_last_step(local, runs):
    case = "interrupted"
    job = local.start("-np", 2, "--max-restarts", 1, *runs.program(2, case))
    job.wait_for("begins at step 3", 2).wait_for("waits for SIGTERM", 2)
    assert "Saved step=3" in job.err
    job.send_signal(signal.SIGTERM)
    assert "Saved step=4" in runs.finish(job, status=128 + signal.SIGTERM).err

    job = runs.check(local.start("-np", 1, *runs.program(1, case)), 1, case)
    assert "begins at step 4" in job.out
    assert not list((runs.folder / case).iterdir())


def test_lightning_shows_in_the_status_and_goes_on_after_it_is_preempted(local, runs):
    case = "lightning_preempted"
    job = local.start("-np", 2, *runs.program(2, case)).wait_for("waits for SIGTERM", 2)
    (status,) = json.loads(local.start("--status", job.pid, "--json").finish().out)
    assert [rank["step"] for rank in status["ranks"]] == [7, 7]
    job.send_signal(signal.SIGTERM)
    runs.finish(job, status=128 + signal.SIGTERM)
    runs.check(local.start("-np", 2, *runs.program(2, case)), 2, case)


@pytest.mark.parametrize("case", ["trainer", pytest.param("lightning", marks=pytest.mark.release)])
def test_compare_finds_no_difference(local, runs, case):
    job = runs.finish(local.start("--compare", "-np", 2, *runs.program(2, case)))
    assert "Same: 2 ranks train as one process" in job.out + job.err
