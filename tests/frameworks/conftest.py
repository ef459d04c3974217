import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from launcher.conftest import OneHost, debian_packages, local, make_cluster  # noqa: F401
from launcher.plan.test_allocation import slurm  # noqa: F401

MAIN = Path(__file__).with_name("programs") / "main.py"
SECONDS = 300  # longer than the launcher's tests wait: these imports are slow
CASES = "trainer", "backend", "lightning", "troubled", "interrupted"


class Runs:
    """Runs cases of programs/main.py, and compares what their ranks found with one process."""

    def __init__(self, folder, expected=None):
        self.folder, self._expected = folder, expected
        folder.mkdir()

    def program(self, ranks, *cases):
        return [MAIN, self.folder, ranks, *cases]

    @staticmethod
    def finish(job, status=0):
        job.wait(SECONDS)
        return job.finish(status)

    def results(self, case):
        return [torch.load(path) for path in sorted(self.folder.glob(f"{case}.*.pt"))]

    def check(self, job, ranks, *cases):
        self.finish(job)
        for case in cases:
            results = self.results(case)
            assert len(results) == ranks
            expected = self._expected.results(case.partition("_")[0])[0]["weights"]
            for result in results:
                assert_close(result["weights"], expected, rtol=1e-5, atol=1e-5)
                assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
                assert ranks == 1 or result["sent"] > sum(w.nbytes for w in expected.values())
        return job


@pytest.fixture
def runs(tmp_path, one_process):
    return Runs(tmp_path / "results", one_process)


@pytest.fixture(scope="session")
def one_process(tmp_path_factory):
    """Has the results of the stock classes on the whole batch."""
    host = OneHost(tmp_path_factory.mktemp("one-process"))
    runs = Runs(host.folder / "results")
    runs.finish(host.spawn([sys.executable, *runs.program(0, *CASES)]))
    yield runs
    host.close()
