from unittest import mock

import pytest

from dpl_launcher.options.settings import Settings
from dpl_launcher.supervisor import stalls
from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.stalls import StallMonitor

WAITING_SCRIPT = """
    import os, time
    from dpl_launcher.runtime import reporting

    def evaluate():
        while not os.path.exists("go"):
            time.sleep(0.01)

    if os.environ["RANK"] != "2":
        time.sleep(0.3)
        reporting.stalled([2], "allreduce at train.py:9", 60)
    evaluate()
"""


def test_one_warning_with_the_late_ranks_stack(anywhere):
    anywhere.write("wait.py", WAITING_SCRIPT)
    job = anywhere.start(*anywhere.ranks(3), "wait.py").wait_for("warning")
    (anywhere.folder / "go").touch()
    job.finish()
    assert job.err.count("warning:") == 1
    assert f"waiting for rank 2 on {anywhere.host_of(2)} for 60 s" in job.err
    assert "waiting in allreduce at train.py:9" in job.err
    assert "in evaluate" in job.err


def test_asking_for_a_stack_harms_no_rank_that_cannot_give_one(local):
    script = """
        import os, time
        from dpl_launcher.runtime import reporting
        if os.environ["RANK"] == "1":
            os.execlp("sh", "sh", "-c", "touch replaced; until [ -e go ]; do sleep 0.05; done")
        while not os.path.exists("replaced"):
            time.sleep(0.01)
        reporting.stalled([1], "barrier", 60)
    """
    job = local.start("-np", 2, local.write("replace.py", script)).wait_for("no Python stack")
    local.write("go", "")
    job.finish()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "state"), [("sleep-early", "running"), ("stop", "stopped by a signal (SIGSTOP)")]
)
def test_stalls_that_the_engine_cannot_see_end_the_job(local, fault, state):
    limits = ["--stall-warning", 0.2, "--stall-timeout", 2]
    job = local.run("-np", 2, *limits, "faults.py", fault, status=1)
    assert "dpl-run: warning: waiting for rank 1" in job.err
    assert f"dpl-run: rank 1 on {local.host_of(1)} stalled the job" in job.err
    assert f"{state} at {local.line_of('faults.py', fault)}" in job.err
    assert local.leftovers() == []


@pytest.mark.parametrize(("seconds", "ends"), [(10, False), (100, True)])
def test_a_slow_start_of_mpi_itself_is_given_time(seconds, ends):
    ranks = [RankState(number, "host") for number in range(2)]
    for rank in ranks:
        rank.record({"kind": "joining"})
        rank.joining_since -= seconds
    overdue = StallMonitor(ranks, Settings(stall_timeout=2), print).tick()
    assert (overdue is not None) == ends


def test_a_late_rank_that_arrives_and_waits_for_the_rest_is_no_new_stall(monkeypatch):
    def warnings_after(rank, late):
        monitor.report(rank, {"waiting_in": "barrier", "late": late, "seconds": 5})
        for _ in range(3):
            clock.now.return_value += 10
            monitor.tick()
        return len(said)

    monkeypatch.setattr(stalls, "deadline_clock", clock := mock.Mock(**{"now.return_value": 0}))
    said = []
    monitor = StallMonitor([RankState(n, "host") for n in range(3)], Settings(), said.append)
    assert warnings_after(0, late=[1, 2]) == 1
    assert warnings_after(1, late=[2]) == 1
    assert warnings_after(2, late=[0]) == 2
