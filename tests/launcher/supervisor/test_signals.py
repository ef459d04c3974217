import os
import signal

import psutil
import pytest


@pytest.mark.parametrize(
    ("number", "status", "report"),
    [
        (signal.SIGINT, 130, "dpl-run: interrupted"),
        (signal.SIGTERM, 143, "dpl-run: stopped by SIGTERM"),
        (signal.SIGKILL, -9, ""),
    ],
    ids=["INT", "TERM", "KILL"],
)
def test_a_signal_to_dpl_run_leaves_nothing(anywhere, number, status, report):
    job = anywhere.start(*anywhere.ranks(3), "--max-restarts", 1, "faults.py", "sleep")
    job.wait_for("running", times=3)
    assert anywhere.leftovers()
    job.send_signal(number)
    assert report in job.finish(status).err
    assert "restart" not in job.err
    assert anywhere.until(lambda: not anywhere.leftovers()), anywhere.leftovers()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
def test_the_grace_period_lets_all_ranks_save_at_one_step(anywhere, number):
    job = anywhere.start(*anywhere.ranks(2), "stoppable.py").wait_for("running", times=2)
    job.send_signal(number)
    job.finish(128 + number)  # or a scheduler would take the job for done
    saved = [line for line in job.out.splitlines() if line.startswith("saved")]
    assert len(saved) == 2
    assert saved[0] == saved[1]


@pytest.mark.slow
def test_sigterm_waits_for_the_first_question_if_a_grace_period_is_given(local):
    script = """
        import os, time
        from dpl_launcher.runtime.reporting import stop_requested
        print("running")
        while not os.path.exists("epoch-over"):
            time.sleep(0.01)
        time.sleep(0.3)
        print(stop_requested())
        time.sleep(0.2)
    """
    job = local.start("--grace-period", 60, local.write("epoch.py", script)).wait_for("running")
    job.send_signal(signal.SIGTERM)
    job.wait_for("got SIGTERM")
    local.write("epoch-over", "")
    assert job.finish(143).out == "running\nTrue\n"


@pytest.mark.slow
def test_the_grace_period_ends(local):
    job = local.start("-np", 2, "--grace-period", 0.3, "faults.py", "sleep").wait_for("running", 2)
    job.send_signal(signal.SIGUSR1)
    assert "ranks still ran after the grace period" in job.finish(138).err
    assert local.leftovers() == []


@pytest.mark.slow
def test_the_timeout_shows_where_the_ranks_were(local):
    local.write("slow.py", "import time\ntime.sleep(600)\n")
    job = local.start("-np", 2, "--timeout", 2, "slow.py").finish(124)
    assert "ran past its --timeout of 2 s" in job.err
    assert local.leftovers() == []


def test_ctrl_z_suspends_the_ranks_too(local):
    code = "import os, time; print(os.getpid(), 'up'); time.sleep(600)"
    job = local.start("python", "-c", code).wait_for("up")
    rank = psutil.Process(int(job.out.split()[0]))
    job.send_signal(signal.SIGTSTP)
    assert local.until(lambda: rank.status() == psutil.Process(job.pid).status() == "stopped")
    job.send_signal(signal.SIGCONT)
    assert local.until(lambda: rank.status() != "stopped")


def test_a_closed_pipe_ends_the_job(local):
    reader, writer = os.pipe()
    job = local.start("-np", 2, "yes", stdout=writer)
    os.close(writer)
    assert os.read(reader, 2) == b"y\n"
    os.close(reader)
    assert job.finish(141).err == ""
    assert local.leftovers() == []
