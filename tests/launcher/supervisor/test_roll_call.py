"""Faults of the launcher's own processes are named, and a suspended job goes on."""

import contextlib
import signal
import sys
import time

import psutil
import pytest

from support.hosts import DPL_RUN

WAITER = """
    import os, time
    from dpl_launcher.runtime.mpi.start import start_mpi
    world = start_mpi()
    print("running", os.environ["RANK"], os.getpid())
    while not os.path.exists("go"):
        time.sleep(0.01)
"""
STEPPER = """
    import os, time, dpl
    dpl.init()
    print("running", dpl.rank(), os.getpid(), flush=True)
    while dpl.rank() == 0 and not os.path.exists("go"):
        time.sleep(0.01)
    dpl.barrier()
"""
ABOVE_THE_RANK = ["agent", "shim", "daemon", "mpiexec"]


def rank_process(job, rank):
    (pid,) = (line.split()[2] for line in job.out.splitlines() if line.split()[1] == str(rank))
    return psutil.Process(int(pid))


def start_waiter(place, *options):
    job = place.start(*place.ranks(2), *options, place.write("waiter.py", WAITER))
    return job.wait_for("running", times=2)


def above(job, rank, role):
    return rank_process(job, rank).parents()[ABOVE_THE_RANK.index(role)]


def test_a_killed_daemon_is_named(anywhere):
    job = start_waiter(anywhere)
    above(job, 1, "daemon").kill()
    report = f"dpl-run: MPI's daemon (hydra_pmi_proxy) on {anywhere.host_of(1)} was killed"
    assert report in job.finish(1).err
    assert anywhere.until(lambda: not anywhere.leftovers()), anywhere.leftovers()


def test_a_script_that_has_finished_is_not_run_again(local):
    script = """
        import atexit, os, time
        atexit.register(lambda: os.environ["RANK"] == "1" and (time.sleep(0.1), os.abort()))
        open(f"ran-{os.environ['RANK']}", "a").write("once")
        while not (os.path.exists("ran-0") and os.path.exists("ran-1")):
            time.sleep(0.01)
    """
    job = local.run("-np", 2, "--max-restarts", 1, local.write("done.py", script), status=134)
    assert "The script had finished on all ranks, so it is not run again" in job.err
    assert (local.folder / "ran-1").read_text() == "once"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "rank", "words"),
    [
        ("agent", 1, "no answer from the agent of rank 1 on n2: it is stopped"),
        ("daemon", 1, "MPI's daemon (hydra_pmi_proxy) on n2 is stopped"),
        ("mpiexec", 0, "mpiexec is stopped"),
    ],
    ids=["agent", "daemon", "mpiexec"],
)
def test_a_stopped_process_is_named_and_ends_the_job(cluster, role, rank, words):
    job = start_waiter(cluster, "--stall-warning", 0.2, "--stall-timeout", 1)
    above(job, rank, role).suspend()
    assert f"dpl-run: warning: {words}" in job.finish(1).err
    assert f"dpl-run: {words}" in job.err
    assert cluster.until(lambda: not cluster.leftovers()), cluster.leftovers()


def suspend(processes, seconds):
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(seconds if number == signal.SIGSTOP else 0)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dpl-run", "mpiexec"])
def test_a_job_that_is_suspended_past_the_stall_timeout_goes_on(cluster, how):
    limits = {"DPL_STALL_TIMEOUT": "6", "DPL_STALL_WARNING": "0"}
    program = cluster.write("stepper.py", STEPPER)
    if how == "mpiexec":
        mpiexec = DPL_RUN.removesuffix("dpl-run") + "mpiexec"
        command = cluster.hosts.command("n1", mpiexec, "-n", 2, sys.executable, program)
        job = cluster.spawn(command, env=limits)
    else:
        job = cluster.start(*cluster.ranks(2), "--stall-timeout", 6, program)
    job.wait_for("running", times=2)
    time.sleep(0.5)  # for rank 1 to begin its wait
    pids = {*cluster.hosts.processes("n1"), *cluster.hosts.processes("n2")}
    suspend(list(map(psutil.Process, pids)), 7)
    time.sleep(0.5)
    if how == "dpl-run":  # as under salloc, where Slurm suspends all but dpl-run
        suspend(list(map(psutil.Process, pids - {job.pid})), 14)
    cluster.write("go", "")
    assert job.finish().err == ""
