"""A run on GPUs that goes on from a checkpoint, or from a rescue, ends as an unbroken one does."""

import re
import subprocess

import pytest
from torch.testing import assert_close

import dpl
from gpu import resumable
from gpu.late_streams import with_late_streams
from gpu.resumable import FATAL_STEP, STEPS, Training
from gpu.torch_groups import process_group
from support.hosts import DPL_RUN
from support.oracle import small_thresholds
from support.ranks import as_parameters, on_ranks

LAYOUTS = "plain", "sharded", "fsdp"


def save_midway(folder, training):
    run = dpl.Checkpointer(folder, **training.train(0, 3).parts)
    run.save(step=3)
    training.train(3, STEPS)  # at once, which must not reach the checkpoint
    run.wait()
    return training


def resume(folder, training):
    assert dpl.Checkpointer(folder, **training.parts).load() == {"step": 3}
    states = training.optimizer.state.values()
    assert {value.device for state in states for value in state.values()} == {dpl.device()}
    return training.train(3, STEPS)


@pytest.mark.parametrize("backend", ["dpl", "nccl"])
@on_ranks("2-gpu")
def test_any_layout_resumes_in_any_other(backend, tmp_path):
    with process_group(backend) as mesh, small_thresholds():
        for saved in LAYOUTS:
            save_midway(tmp_path / saved, Training(saved, mesh))
            for loaded in LAYOUTS:
                resume(tmp_path / saved, Training(loaded, mesh, seed=5)).assert_as_one_process()


@on_ranks("2-gpu")
@with_late_streams
def test_dropout_resumes_bit_for_bit(tmp_path):
    with process_group("dpl") as mesh, small_thresholds():
        for layout in LAYOUTS:
            unbroken = save_midway(tmp_path / layout, Training(layout, mesh, dropout=0.5))
            resumed = resume(tmp_path / layout, Training(layout, mesh, seed=5, dropout=0.5))
            assert_close(resumed.weights(), unbroken.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("setup", as_parameters("2-gpu"))
def test_the_survivor_of_a_killed_rank_saves_the_last_step(setup, jobs, tmp_path):
    count, hardware, _ = jobs.resolve(setup)
    options = jobs.prepare(hardware, tmp_path), "--max-restarts", "1", "--timeout", "360"
    command = [DPL_RUN, "-np", count, *options, resumable.__file__, tmp_path / "run"]
    job = subprocess.run(command, capture_output=True, text=True, input="", timeout=390)
    report = rf"rank 1 on \S+ was killed.*Saved step={FATAL_STEP} as \S+, from rank 0\."
    assert re.search(report, job.stderr, re.DOTALL), job.stderr
    resumed = [f"resumed at {step} on cuda" for step in (0, FATAL_STEP)]
    assert job.stdout.splitlines() == [*resumed, "trained as one process"], job.stderr
    assert job.returncode == 0
