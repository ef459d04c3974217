"""Runs a script as the job that was asked for and then as one process, and prints the verdict."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from dpl_launcher.compare import report
from dpl_launcher.compare.differences import Recording, find_difference
from dpl_launcher.errors import LaunchError
from dpl_launcher.options.settings import Settings
from dpl_launcher.plan.job import Job, plan_job
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.compare.log import RunOrders
from dpl_launcher.runtime.hosts import Host
from dpl_launcher.runtime.mpi.library import choose_mpi
from dpl_launcher.supervisor.restarts import run_job

_STOPPED = [128 + each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)]


class _Stopped(Exception):
    """A signal has ended a run. The argument is the status."""


def run_comparison(settings: Settings, say: Callable[[str], None]) -> int:
    """Returns 0 if the two train alike and 1 if they differ. If it cannot tell, it raises."""
    job = _plan(settings)
    for note in dict.fromkeys(settings.notes):
        say(f"note: {note}")
    program = replace(settings.program, count=1, hosts=[Host("localhost")])
    alone = Settings([program], settings.environment, stdin_rank=None, mpi=settings.mpi)
    one_process = plan_job(replace(alone, timeout=settings.timeout, pin=settings.pin))

    def record(run: Job, failure: str, follows: str | None, otherwise: bool = False) -> Recording:
        logs = [_unnamed_file(files) for _ in range(run.size)]
        orders = RunOrders(settings.compare_steps, job.size, logs, follows, otherwise)
        settings.environment[env_vars.COMPARE] = json.dumps(orders)
        status = run_job(run, choose_mpi(os.environ, settings.mpi))
        print(file=sys.stderr, flush=True)  # a progress bar has left its line unfinished
        if status in _STOPPED:
            raise _Stopped(status)
        if status:
            raise LaunchError(f"cannot compare: {failure}")
        return Recording(logs)

    with ExitStack() as files:
        try:
            say(f"--compare: the first steps on {job.size} ranks")
            ranks = record(job, f"the script has failed on {job.size} ranks", None)
            report.require_steps(ranks)
            say("--compare: the same steps in one process")
            one = record(one_process, report.ONE_PROCESS_FAILED, ranks.path)
            again = None
            if find_difference(ranks, one):
                say("--compare: one process again, to see how much of the gap is rounding")
                again = record(one_process, report.ONE_PROCESS_FAILED, ranks.path, True)
        except _Stopped as stopped:
            return int(stopped.args[0])
        status, text = report.verdict(ranks, one, again)
    print(text)
    return status


def _plan(settings: Settings) -> Job:
    if len(settings.programs) > 1:
        raise LaunchError("--compare takes one program")
    if any(env_vars.profiling_switches(settings.environment)):
        raise LaunchError("--compare slows the steps down, so leave out --timeline and --summary")
    settings.stdin_rank, settings.max_restarts = None, 0
    # TF32 would round float32 to 10 bits, and so hide small differences.
    settings.environment["NVIDIA_TF32_OVERRIDE"] = "0"
    job = None if settings.discovery else plan_job(settings)
    if job is None or job.node or not job.is_local:
        raise LaunchError(
            "--compare runs on this host alone. Give -np, and in a batch job -H localhost. "
            "For more ranks than GPUs, add --share-gpus"
        )
    if job.size < 2:
        raise LaunchError("--compare needs 2 ranks or more: give -np, and on one GPU --share-gpus")
    return job


def _unnamed_file(files: ExitStack) -> str:
    """Returns a path that only this user can open, to a file that ends when dpl-run does."""
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    return f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"
