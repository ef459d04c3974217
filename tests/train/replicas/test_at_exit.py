"""Drift after the last check is found when the job ends. Each case needs a job of its own."""

import subprocess

import pytest

from support.hosts import DPL_RUN

SCRIPT = """
import sys, torch, dpl

def main():
    model = torch.nn.Linear(50, 50)
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    for step in range(1, 8):
        if step == 5 and dpl.rank() == 1 and sys.argv[1] == "drift":
            model.weight.data[0, 0] += 1
        model(torch.ones(50)).sum().backward()
        optimizer.step()
    if dpl.rank() == 0 and sys.argv[1] == "export":
        for parameter in model.parameters():
            parameter.data.mul_(0.5)
    return model, optimizer

dpl.init()
model, kept = main()
if sys.argv[2] == "dropped":
    del model, kept
    dpl.shutdown()
if sys.argv[2] == "replaced":
    del kept
    plain = torch.optim.SGD(model.parameters())
    for _ in range(2):
        (model.weight * dpl.rank()).sum().backward()
        plain.step()
if sys.argv[1] == "evaluate" and dpl.rank() == 1:
    [model(x) for x in dpl.DataLoader(torch.ones(8, 50), 4)]
if sys.argv[2] == "dropped":
    dpl.init()
    [torch.nn.Linear(1, 1)(x) for x in dpl.DataLoader(torch.ones(8, 1), 4)]
if sys.argv[1] == "export":
    next(alive_at_exit := iter(dpl.DataLoader(range(8), 4, shuffle=True)))
"""


def run(tmp_path, options, *arguments):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [DPL_RUN, "--cpu", "--timeout", "120", "-np", "2", *options, script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "end", "status"), [(["--no-strict"], "dropped", 0), ([], "kept", 1)]
)
def test_drift_is_reported(tmp_path, options, end, status):
    result = run(tmp_path, options, "drift", end)
    assert result.returncode == status, result.stderr
    assert (
        "after step 7 of the optimizer at this line, parameter weight differs on rank 1"
        in result.stderr
    )
    assert "train.py:6" in result.stderr
    assert ("have not combined their results" in result.stderr) == (end == "dropped")


@pytest.mark.slow
def test_rank_0_may_change_its_weights_after_training(tmp_path):
    result = run(tmp_path, ["--strict"], "export", "kept")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_evaluating_alone_and_training_on_without_wrapping_are_told(tmp_path):
    result = run(tmp_path, ["--no-strict"], "evaluate", "replaced")
    assert result.returncode == 0
    assert "number 0 differs on rank 1. This SGD is not wrapped" in result.stderr
    assert "train.py:29: DplWarning: rank 1 alone iterated" in result.stderr
