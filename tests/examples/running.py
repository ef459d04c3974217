"""Runs a program of examples/ on the ranks of a shared job."""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

from torch.optim.optimizer import register_optimizer_step_post_hook

import dpl
from support.ranks import resolve

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(setup, name, *arguments):
    """Returns what this rank printed, and the parameters that it trained.

    It checks that they were on the set-up's device, and that its backend carried the gradients.
    """
    parameters, steps = [], 0

    def after_step(optimizer, *_):
        nonlocal steps
        steps += 1
        parameters[:] = optimizer.param_groups[0]["params"]

    path = str(EXAMPLES / name)
    with (
        mock.patch.object(sys, "argv", [path, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        register_optimizer_step_post_hook(after_step),
    ):
        runpy.run_path(path, run_name="__main__")

    _, hardware, backend = resolve(setup)
    assert {each.device.type for each in parameters} == {"cuda" if hardware == "gpu" else "cpu"}
    assert dpl.stats()["backend"] == backend
    assert dpl.stats()["bytes_sent"] >= steps * sum(each.nbytes for each in parameters) / dpl.size()
    return printed.getvalue(), parameters
