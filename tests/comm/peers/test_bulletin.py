"""A large job's news, stalls and exit cost about N log N messages, where all to all is N * N."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from support.hosts import DPL_RUN, ManyHosts, needs_hosts

SUPPORT = Path(__file__).parents[2] / "support"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("size", "ending"),
    [
        (128, ["stopped", 0]),
        pytest.param(256, ["late", 200], marks=slow),
        pytest.param(256, ["exit"], marks=slow),
        pytest.param(1024, ["stopped", 0], marks=[slow, pytest.mark.release]),
    ],
)
def test_simulated_ranks(size, ending):
    """The program also checks that every rank names the late one, or hears of every exit."""
    argv = [sys.executable, SUPPORT / "simulated_job.py", size, *ending]
    counts = json.loads(subprocess.check_output(list(map(str, argv)), timeout=300))
    unit = size * math.log2(size)
    assert counts.pop("start") <= 12 * unit  # so many collectives set a job up
    assert counts.pop("allreduce") == 2 * unit  # the round, and the data
    (ending_count,) = counts.values()
    assert size < ending_count < 3 * unit


@slow
def test_real_ranks_on_eight_hosts(tmp_path):
    needs_hosts()
    with ManyHosts(tmp_path, 8) as hosts:
        layout = ",".join(f"{host}:5" for host in hosts.addresses)
        job = hosts.dpl_run("-H", layout, "--cpu", SUPPORT / "light_rank.py", timeout=300)
    assert (job.returncode, job.stderr) == (0, "")
    counts = list(map(json.loads, job.stdout.splitlines()))
    assert len(counts) == 40
    for phase in ("news", "exit"):
        assert 40 < sum(each[phase] for each in counts) < 40 * 39


@slow
def test_a_script_may_finalise_mpi_under_a_hub():
    argv = [DPL_RUN, "-np", "10", "--cpu", SUPPORT / "light_rank.py", "finalize"]
    job = subprocess.run(argv, capture_output=True, text=True, input="", timeout=120)
    assert (job.returncode, job.stderr, job.stdout.count("news")) == (0, "", 10)


@slow
@pytest.mark.parametrize(("size", "slow_rank"), [(2, 1), (10, 9), (10, 0)])
def test_an_exit_leaves_nobody_waiting_and_no_mail(size, slow_rank):
    """UCX warns of mail that is left, on standard output."""
    argv = [DPL_RUN, "-np", size, "--cpu", "--timeout", 60, SUPPORT / "light_rank.py"]
    output = subprocess.check_output(list(map(str, [*argv, "slow", slow_rank])), input=b"")
    assert [json.loads(line)["left"] for line in output.splitlines()] == [False] * size
