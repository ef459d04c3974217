"""Real jobs are told to stop, and save their last step first."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch

import dpl
from support.hosts import DPL_RUN
from support.torchrun import torchrun_commands

pytestmark = pytest.mark.slow
# Each step lowers the bias by 1. From step 3 on, `then` runs before the backward pass, and `after`
# after the note.
PROGRAM = """if True:
    import multiprocessing, os, signal, sys, time, torch, dpl
    multiprocessing.set_start_method('fork')
    dpl.init()
    model = torch.nn.Linear(4, 2)
    torch.nn.init.zeros_(model.bias)
    sgd = torch.optim.SGD(model.parameters(), 1.0)
    optimizer = dpl.DistributedOptimizer(sgd, model, shard=True)
    run = dpl.Checkpointer(sys.argv[1], model=model, optimizer=optimizer)
    for step, x in enumerate(dpl.DataLoader(torch.ones(10**5, 4), 2, num_workers={workers}), 1):
        if step == 3:
            {then}
        optimizer.zero_grad()
        model(x).sum(1).mean().backward()
        optimizer.step()
        run.save_on_failure(step=step)
        {after}
"""
READY = 'dpl.rank() or print("ready", flush=True)'
# Python would not handle a signal that comes just as one long sleep begins, until that has ended.
EVALUATES = f"{READY}; [time.sleep(0.1) for _ in range(10**4)]"
ASKS = "if dpl.should_stop(): break"


def script(tmp_path, then=READY, after="time.sleep(0.01)", workers=0):
    (tmp_path / "train.py").write_text(PROGRAM.format(then=then, after=after, workers=workers))
    return tmp_path / "train.py", tmp_path / "run"


def stopped(command, number=None, **variables):
    """Returns the status and the report. Sends the signal once the job is ready."""
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | variables | {"PYTHONWARNINGS": "ignore"},
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as job:
        if number:
            assert job.stdout.readline() == "ready\n", job.stderr.read()
            job.send_signal(number)
        report = job.communicate(timeout=380)[1]
    return job.returncode, report


def saved_step(tmp_path, report):
    """Checks the checkpoint that the report names."""
    found = re.search(r"Saved step=(\d+) as (\S+), from", report)
    assert found, report
    model, step = torch.nn.Linear(4, 2), int(found[1])
    dpl.init()
    try:
        assert dpl.load(found[2], model=model) == {"step": step}
    finally:
        dpl.shutdown()
    assert model.bias.tolist() == [-step] * 2
    assert os.listdir(tmp_path / "run") == ["checkpoint_000001"]
    return step


def test_sigterm_saves_the_shards_though_the_loaders_workers_are_killed_too(tmp_path):
    then = f"[os.kill(w.pid, 9) for w in multiprocessing.active_children()]; {READY}"
    command = DPL_RUN, "-np", 2, "--cpu", "--grace-period", 300
    status, report = stopped([*command, *script(tmp_path, then, workers=1)], signal.SIGTERM)
    assert status and saved_step(tmp_path, report) >= 3


def test_sigterm_to_one_rank_under_torchrun_saves_all_shards(tmp_path):
    then = "dpl.rank() and signal.raise_signal(signal.SIGTERM)"
    (command,) = torchrun_commands([2], script(tmp_path, then), None)
    status, report = stopped(command)
    assert status and saved_step(tmp_path, report) >= 2


@pytest.mark.parametrize(
    ("number", "after", "variable"),
    [(signal.SIGINT, ASKS, "LSB_JOBID"), (signal.SIGUSR2, "time.sleep(0.01)", "SGE_TASK_ID")],
    ids=["LSF", "SGE"],
)
def test_a_schedulers_signal_saves_whether_or_not_the_script_asks(
    number, after, variable, tmp_path
):
    command = DPL_RUN, "-np", 1, "--cpu", "--grace-period", 300, *script(tmp_path, after=after)
    status, report = stopped(command, number, **{variable: "1"})
    assert status == 128 + number and f"stopped by {number.name}" in report
    assert saved_step(tmp_path, report) >= 2


def test_a_script_in_a_long_evaluation_is_not_waited_for(tmp_path):
    command = sys.executable, *script(tmp_path, EVALUATES)
    status, report = stopped(command, signal.SIGTERM)
    assert status == 143 and saved_step(tmp_path, report) == 2


def test_the_report_says_what_became_of_the_step_of_a_script_that_asks_too_late(tmp_path):
    program = script(tmp_path, EVALUATES, ASKS)
    status, report = stopped([DPL_RUN, "-np", 1, "--cpu", "--grace-period", 9, *program], 15)
    assert status == 143
    # A slow machine may need more than the last third of the grace period.
    assert ("not saved" in report and "grace period" in report) or saved_step(tmp_path, report) == 2


SEVERAL_CHECKPOINTERS = """if True:
    import gc, signal, sys, weakref, torch, dpl
    dpl.init()
    models = weakref.WeakValueDictionary()

    def checkpointer(name):
        models[name] = model = torch.nn.Linear(2, 2)
        return dpl.Checkpointer(f"{sys.argv[1]}/{name}", model=model)

    def earlier_trial():
        models["earlier"].run = run = checkpointer("earlier")  # a cycle, as in a framework
        run.save_on_failure(step=1)

    def train():
        dropped, seldom, often = map(checkpointer, ["dropped", "seldom", "often"])
        dropped.save_on_failure(step=1)
        seldom.save_on_failure(step=1)
        del dropped
        for step in 1, 2:
            often.save_on_failure(step=step)
        gc.collect()
        assert sorted(models) == ["often", "seldom"]
        signal.raise_signal(signal.SIGTERM)
        often.save_on_failure(step=3)

    earlier_trial()
    train()
"""


def test_all_checkpointers_in_use_save_though_the_exit_frees_them(tmp_path):
    status, report = stopped([sys.executable, "-c", SEVERAL_CHECKPOINTERS, tmp_path])
    assert status == 143, report
    saved = re.findall(r"Saved step=(\d) as \S+/(\w+)/checkpoint", report)
    assert sorted(saved) == [("1", "seldom"), ("3", "often")]


ONE_AFTER_THE_OTHER = """if True:
    import signal, sys, torch, dpl
    dpl.init()

    def train():
        first = dpl.Checkpointer(f"{sys.argv[1]}/first", model=torch.nn.Linear(2, 2))
        first.save_on_failure(step=1)
        second = dpl.Checkpointer(f"{sys.argv[1]}/second", model=torch.nn.Linear(2, 2))
        second.save_on_failure(step=1)
        signal.raise_signal(signal.SIGTERM)
        second.save_on_failure(step=2)

    train()
"""


def test_a_checkpointer_in_use_saves_though_a_newer_one_was_made_since_its_note(tmp_path):
    status, report = stopped([sys.executable, "-c", ONE_AFTER_THE_OTHER, tmp_path])
    assert status == 143, report
    saved = re.findall(r"Saved step=(\d) as \S+/(\w+)/checkpoint", report)
    assert sorted(saved) == [("1", "first"), ("2", "second")]
