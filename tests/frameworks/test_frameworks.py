"""The Hugging Face Trainer, Accelerate and Lightning train on dpl as one process does."""

import importlib.util
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from support.hosts import DPL_RUN
from support.ranks import as_parameters
from support.torchrun import free_port

FRAMEWORKS = "trainer", "accelerate", "lightning"
PADDED = [f"{name}-padded" for name in FRAMEWORKS]
BIN = Path(sys.executable).parent


def assert_same_training(found, expected, tolerance=1e-5):
    for part in ("weights", "metrics"):
        assert expected[part]
        assert_close(found[part], expected[part], rtol=tolerance, atol=tolerance)


def assert_ran_on_dpl(results, ranks):
    assert [result["backend"] for result in results] == ["dpl"] * ranks
    for result in results:
        gradients = sum(weight.nbytes for weight in result["weights"].values())
        assert result["bytes sent"] >= result["steps"] * gradients > 0
        assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)


@pytest.fixture
def check(runs, one_process, subtests):
    """Waits for a job, and compares each of its cases with one process."""

    def check(job, cases, ranks=2, tolerance=1e-5):
        runs.finish(job)
        for case, expected in one_process(*cases).items():
            with subtests.test(case):
                assert_ran_on_dpl(results := runs.results(case), ranks)
                for result in results:
                    assert_same_training(result, expected, tolerance)

    return check


@pytest.mark.slow
@pytest.mark.release
def test_accelerate_under_dpl_run(local, runs, check):
    check(local.start("-np", 2, "--strict", *runs.program(2, "accelerate")), ["accelerate"])


@pytest.mark.slow
def test_under_dpl_run(local, runs, check, one_process, subtests):
    on_gloo = [f"{case}-gloo" for case in PADDED]
    alone = one_process(*FRAMEWORKS, *PADDED)
    program = runs.program(2, *FRAMEWORKS, *PADDED, *on_gloo)
    check(local.start("-np", 2, "--strict", *program), FRAMEWORKS)

    for case, control in zip(PADDED, on_gloo, strict=True):
        with subtests.test(f"{case} differs from one process, just as it does on Gloo"):
            assert_ran_on_dpl(results := runs.results(case), 2)
            for result, expected in zip(results, runs.results(control), strict=True):
                assert (expected["backend"], expected["bytes sent"]) == ("gloo", 0)
                assert_same_training(result, expected)
            with pytest.raises(AssertionError, match="not close"):
                assert_same_training(results[0], alone[case])


@pytest.mark.slow
@pytest.mark.parametrize("setup", as_parameters("2-gpu"))
def test_on_gpus(setup, jobs, local, runs, check):
    count, hardware, _ = jobs.resolve(setup)
    option = jobs.prepare(hardware, local.folder)
    for package in "transformers", "peft", "accelerate", "lightning":
        if not importlib.util.find_spec(package):  # which is seconds faster than importing it
            pytest.skip(f"needs {package}")
    can_run_lightning = torch.cuda.device_count() >= int(count)  # it lets no ranks share a GPU
    cases = [case for case in FRAMEWORKS if case != "lightning" or can_run_lightning]
    # `local` hides the GPUs, and the one process that the ranks are compared with stays that way.
    shown = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "PATH")}
    job = local.start("-np", count, option, "--strict", *runs.program(count, *cases), env=shown)
    check(job, cases, int(count), tolerance=1e-4)
    for case in cases:
        for result in runs.results(case):
            assert (result["devices"], result["transport"]) == (["cuda"], "nccl")


@pytest.mark.slow
def test_under_torchrun(local, runs, check):
    """The other two meet torchrun in the next test, since `accelerate launch` runs it."""
    torchrun = BIN / "torchrun", "--nproc-per-node=2", f"--master-port={free_port()}"
    check(local.spawn([*torchrun, *runs.program(2, "lightning")]), ["lightning"])


@pytest.mark.slow
def test_under_accelerate_launch(local, runs, check):
    # Without --multi_gpu it starts one process, even on CPUs and whatever --num_processes says.
    options = "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"
    cases = "trainer", "accelerate"
    command = [BIN / "accelerate", "launch", *options, *runs.program(2, *cases)]
    check(local.spawn(command, {"HF_HOME": str(local.folder)}), cases)  # with no saved options


@pytest.mark.slow
def test_lightning_starts_the_ranks_itself(local, runs, check):
    check(local.spawn([sys.executable, *runs.program(2, "lightning")]), ["lightning"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "launcher", "cases"),
    [
        (1, [DPL_RUN], FRAMEWORKS),  # both ranks inherit the SLURM_PROCID of the batch script
        (2, ["srun", "python"], ["lightning"]),
        pytest.param(2, ["srun", "--mpi=pmi2", "python"], ["lightning"], marks=pytest.mark.release),
    ],
    ids=["dpl-run", "srun", "srun-pmi2"],
)
def test_in_a_slurm_batch_script(slurm, runs, check, nodes, launcher, cases):
    command = shlex.join(map(str, [*launcher, *runs.program(2, *cases)]))
    script = slurm.write("job.sh", f"#!/bin/sh\n{command}\necho $? >status\n")
    options = f"--nodes={nodes}", f"--ntasks-per-node={2 // nodes}", "--output=log"
    slurm.slurm("sbatch", *options, script).finish()
    # sbatch --wait would notice the end up to 32 seconds late.
    wait = "until [ -s status ]; do sleep 0.1; done; cat log; exit $(cat status)"
    check(slurm.spawn(["sh", "-c", wait]), cases)
