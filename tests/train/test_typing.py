"""A user's script that wraps an optimizer passes `mypy --strict`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dpl

SCRIPT = """
from typing import assert_type

import torch

import dpl

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.AdamW(model.parameters())
optimizer = dpl.DistributedOptimizer(optimizer, model, max_grad_norm=1.0)
with optimizer.no_sync():
    print(optimizer.grad_norm)


def train(opt: dpl.WrappedOptimizer, group: dpl.Group | None = None) -> None:
    torch.optim.lr_scheduler.StepLR(opt, 1)
    torch.amp.GradScaler("cpu").step(opt)
    with opt.no_sync():
        opt.step()
    assert_type(opt.grad_norm, torch.Tensor | None)
    opt.no_sync(True)  # wrong


train(dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model))
train(torch.optim.SGD(model.parameters()))  # wrong
assert_type(dpl.__version__, str)
assert_type(dpl.is_initialized(), bool)
dpl.is_initialised()  # wrong
"""


@pytest.mark.slow
def test_mypy_refuses_only_the_wrong_lines(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(SCRIPT)
    cache = pytestconfig.cache.mkdir("mypy")  # reading torch takes most of the time
    options = "--strict", "--follow-imports=silent", f"--cache-dir={cache}"
    root = Path(dpl.__file__).parents[1]  # mypy finds it by itself, unless it is editable
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": "" if root.name == "site-packages" else str(root)},
        capture_output=True,
        text=True,
        timeout=380,
    )
    refused = {int(number) for number in re.findall(r"script\.py:(\d+): error", result.stdout)}
    wrong = {n for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}
    assert refused == wrong, result.stdout + result.stderr
