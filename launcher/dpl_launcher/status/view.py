"""Prints the running jobs, once or again and again, as tables or as JSON."""

import json
import shutil
import sys
import time
from datetime import timedelta

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.settings import Settings
from dpl_launcher.runtime.accounting import summary
from dpl_launcher.runtime.accounting.ledger import RECENT_SECONDS
from dpl_launcher.runtime.wording import format_ranges
from dpl_launcher.status.query import Record, ask_jobs
from dpl_launcher.supervisor.stacks import format_frames

_SECONDS_BETWEEN_VIEWS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_STATES = {
    "compute": "computing",
    "communication": "communicating",
    "waiting": "waiting for other ranks",
    "stopped": "stopped by a signal",
    "held back": "held back, since nobody takes dpl-run's output",
    "no answer": "no answer: its host is down or cut off, or its agent is stopped",
}


def show_status(settings: Settings) -> int:
    pid = settings.status_of
    jobs = ask_jobs(pid)
    if pid is not None and not jobs:
        raise LaunchError(f"process {pid} is no running dpl-run of yours on this host")
    while True:
        text = json.dumps(jobs) if settings.json else describe_jobs(jobs, settings.stacks)
        if settings.watch and not settings.json:
            text = _CLEAR_SCREEN + _fitted(text) if sys.stdout.isatty() else f"{text}\n"
        print(text, flush=True)
        if not settings.watch:
            return 0
        time.sleep(_SECONDS_BETWEEN_VIEWS)
        jobs = ask_jobs(pid)
        if pid is not None and not jobs:  # the one job has ended
            return 0


def _fitted(text: str) -> str:
    """Keeps the top of a long view on the screen."""
    lines, room = text.splitlines(), max(3, shutil.get_terminal_size().lines - 1)
    if len(lines) > room:
        lines[room - 1 :] = [f"({len(lines) - room + 1} more lines)"]
    return "\n".join(lines)


def describe_jobs(jobs: list[Record], with_stacks: bool) -> str:
    described = ("\n  ".join(_job_lines(job, with_stacks)) for job in jobs)
    return "\n\n".join(described) or "You have no running dpl-run on this host."


def _job_lines(job: Record, with_stacks: bool) -> list[str]:
    if job["state"] == "no answer":
        return [f"job {job['pid']}: dpl-run does not answer. It may be suspended, as by Ctrl-Z"]
    age, ranks = timedelta(seconds=round(job["seconds"])), job["ranks"]
    lines = [f"job {job['pid']}: {job['command']} (in {job['folder']}, for {age})"]
    if not ranks:
        return [*lines, "Its ranks are being started or ended."]
    if job["node"]:
        lines.append("These are the ranks of this host. The host of node 0 shows the whole job.")
    # The findings come first, so that a large job does not push them off the screen.
    periods = [0 if rank["steps_per_second"] else rank["period"] or 0 for rank in ranks]
    if min(periods) > RECENT_SECONDS:
        lines.append(f"No step has ended for {min(periods):.0f} s.")
    lines += [line for finding in job["findings"] for line in finding["text"].splitlines()]
    table = summary.table(list(map(_cells, ranks)))
    lines += map("  ".join, zip(table, ["now", *map(_whereabouts, ranks)], strict=True))
    return lines + (_stack_lines(ranks) if with_stacks else [])


def _cells(rank: Record) -> dict[str, str]:
    step = "" if rank["step"] is None else str(rank["step"])
    return (
        {"rank": str(rank["rank"]), "host": rank["host"], "step": step}
        | summary.rate_cells(rank)
        | {"memory": summary.mebibytes(rank["memory"])}
        | {"GPU memory": summary.mebibytes(rank["gpu_memory"])}
    )


def _whereabouts(rank: Record) -> str:
    state: str = rank["state"]
    text = _STATES.get(state, state)
    if rank["line"]:
        text += f" at {rank['line']}"
    if (seconds := rank["seconds_in_state"] or 0) >= 1:
        text += f", for {seconds:.0f} s"
    return text


def _stack_lines(ranks: list[Record]) -> list[str]:
    """Shows equal stacks once."""
    groups: dict[str, list[int]] = {}
    for rank in ranks:
        stack = format_frames(rank["stack"]) or "  no Python stack is available"
        groups.setdefault(stack, []).append(rank["rank"])
    lines = []
    for stack, numbers in groups.items():
        lines += [f"rank{'s' * (len(numbers) > 1)} {format_ranges(numbers)}:", *stack.splitlines()]
    return lines
