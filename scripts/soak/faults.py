"""The faults of the soak, and what dpl-run's report must say of each."""

import contextlib
import random
import signal
import time
from collections.abc import Collection

import psutil
from watched_job import WatchedJob, role_of

STALL_TIMEOUT = 15
# None: the job must go on as if nothing had happened.
REPORTS = {
    "kill-rank": "was killed by SIGKILL",
    "kill-saving-rank": "was killed by SIGKILL",
    "term-rank": "SIGTERM|143",
    "term-job": "stopped by SIGTERM|DataLoader worker|ConnectionRe|EOFError|FileNotFoundError",
    "kill-agent": "its agent was killed",
    "kill-shim": "mpiexec ended",
    "kill-daemon": "MPI's daemon",
    "kill-mpiexec": "mpiexec ended|MPI's daemon",
    "stop-rank": "stalled the job",
    "stop-agent": "no answer from the agent",
    "stop-daemon": "MPI's daemon .* is stopped",
    "unread-kill-rank": "was killed by SIGKILL",
    "unread": None,
    "suspend": None,
    "ctrl-z": None,
}


def victims(job: WatchedJob, fault: str, spared: Collection[int] = ()) -> list[psutil.Process]:
    role = fault.rpartition("-")[2].replace("job", "rank")
    return [p for p in job.place.processes() if p.pid not in spared and role_of(p) == role]


def strike(job: WatchedJob, fault: str, candidates: list[psutil.Process], pick: float) -> None:
    """Returns once a fault that the job must outlast is over. `pick` is from 0 to 1."""
    if fault.startswith("unread"):
        job.reading.clear()
        (job.folder / "chatter").touch()
        time.sleep(3)
        (job.folder / "chatter").unlink()
    if fault in ("suspend", "ctrl-z"):
        everybody = (
            job.place.processes() if fault == "suspend" else [psutil.Process(job.process.pid)]
        )
        order = random.Random(pick)
        _send(
            order.sample(everybody, len(everybody)),
            signal.SIGSTOP if fault == "suspend" else signal.SIGTSTP,
        )
        time.sleep(STALL_TIMEOUT + 2)
        _send(order.sample(everybody, len(everybody)), signal.SIGCONT)
    elif fault == "term-job":  # as a scheduler does, which signals the loaders' workers too
        workers = [worker for rank in candidates for worker in rank.children()]
        _send([psutil.Process(job.process.pid), *candidates, *workers], signal.SIGTERM)
        job.requeue()
    elif fault != "unread":
        numbers = {"stop": signal.SIGSTOP, "term": signal.SIGTERM}
        victim = candidates[int(pick * len(candidates))]
        _send([victim], numbers.get(fault.partition("-")[0], signal.SIGKILL))


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
