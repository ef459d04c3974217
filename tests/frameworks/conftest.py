import sys
from pathlib import Path

import pytest
import torch

from launcher.conftest import OneHost, debian_packages, local, make_cluster  # noqa: F401
from launcher.plan.test_allocation import slurm  # noqa: F401

MAIN = Path(__file__).with_name("programs") / "main.py"
SECONDS = 240


class Runs:
    """Runs cases of programs/main.py, and reads what their ranks found."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()

    def program(self, ranks, *cases):
        return [MAIN, self._folder, ranks, *cases]

    @staticmethod
    def finish(job):
        job.wait(SECONDS)  # longer than the launcher's tests wait: these imports are slow
        return job.finish()

    def results(self, case):
        paths = sorted(self._folder.glob(f"{case}.*.pt"))
        return [torch.load(path, map_location="cpu") for path in paths]


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "results")


@pytest.fixture(scope="session")
def one_process(tmp_path_factory):
    """Gives the results of plain scripts on the whole batch, by case. Each runs once."""
    host = OneHost(tmp_path_factory.mktemp("one-process"))
    runs = Runs(host.folder / "results")

    def results(*cases):
        if missing := [case for case in cases if not runs.results(case)]:
            runs.finish(host.spawn([sys.executable, *runs.program(1, *missing)]))
        return {case: runs.results(case)[0] for case in cases}

    yield results
    host.close()
