"""Asks this user's running jobs how they are, and turns their answers into plain data."""

import select
import socket
import time
from typing import Any

from dpl_launcher.ipc.wire import Link, Message
from dpl_launcher.runtime.accounting.findings import Figures, findings
from dpl_launcher.runtime.accounting.ledger import Reading, Totals
from dpl_launcher.runtime.accounting.summary import rates
from dpl_launcher.supervisor.stacks import parse_dump, users_line
from dpl_launcher.supervisor.status_server import is_own_user, list_jobs

Record = dict[str, Any]  # a job or a rank, as --json prints it
_TIME_TO_ANSWER = 3.0


class _Answers:
    """What one job has sent so far."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.job: Message | None = None
        self.statuses: dict[int, Message] = {}

    def add(self, message: Message) -> None:
        if message["kind"] == "job":
            self.job = message
        else:
            self.statuses[message["rank"]] = message

    @property
    def are_complete(self) -> bool:
        if self.job is None:
            return False
        return all(rank in self.statuses for rank, _, is_linked in self.job["ranks"] if is_linked)


def ask_jobs(only_pid: int | None) -> list[Record]:
    jobs: dict[Link, _Answers] = {}
    for address, pid in list_jobs().items():
        if only_pid in (None, pid) and (link := _connect(address)):
            jobs[link] = _Answers(pid)
    links, deadline = list(jobs), time.monotonic() + _TIME_TO_ANSWER
    while awaited := {link.socket: link for link in jobs if not jobs[link].are_complete}:
        ready = select.select(awaited, [], [], max(0, deadline - time.monotonic()))[0]
        if not ready:
            break
        for link in map(awaited.__getitem__, ready):
            if (messages := link.receive()) is None:  # the job has just ended
                del jobs[link]
            for message in messages or ():
                jobs[link].add(message)
    for link in links:
        link.socket.close()
    return sorted(map(_job_record, jobs.values()), key=lambda job: job["pid"])


def _connect(address: str) -> Link | None:
    """Returns None if the job has just ended, or if another user has made that address."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(address) == 0 and is_own_user(connection):
        return Link(connection)
    connection.close()
    return None


def _job_record(answers: _Answers) -> Record:
    job = answers.job or {"ranks": []}
    ranks, figures = [], []
    for rank, host, _ in job["ranks"]:
        status = answers.statuses.get(rank, {})
        reading = Reading.from_json(status["ledger"]) if status.get("ledger") else None
        ranks.append({"rank": rank, "host": host} | _rank_record(status, reading, job["folder"]))
        if reading and not status["exited"]:
            figures.append(Figures(rank, host, reading, reading.recent))
    is_whole_job = figures and len(figures) == len(ranks) and not job["node"]
    return {
        "pid": answers.pid,
        "state": "running" if ranks else "starting" if answers.job else "no answer",
        **{name: job.get(name) for name in ("command", "folder", "seconds", "node")},
        "ranks": ranks,
        "findings": [finding._asdict() for finding in (findings(figures) if is_whole_job else [])],
    }


def _rank_record(status: Message, reading: Reading | None, folder: str) -> Record:
    frames = parse_dump(status.get("stack", ""))
    state = _state(status, reading)
    is_timed = reading and not (status["exited"] or status["stopped"] or status["held_back"])
    return {
        "step": reading.steps if reading else None,
        "period": reading.recent.seconds if reading else None,
        **(rates(reading.recent) if reading else dict.fromkeys(rates(Totals()))),
        "memory": status.get("memory"),
        "gpu_memory": (reading and reading.gpu_memory) or None,
        "state": state,
        "seconds_in_state": reading.seconds_in_account if reading and is_timed else None,
        "line": users_line(frames, folder).removeprefix(" at ") or None,
        "stack": frames,
    }


def _state(status: Message, reading: Reading | None) -> str:
    if not status:
        return "no answer"
    for flag in ("exited", "stopped", "held_back"):
        if status[flag]:
            return flag.replace("_", " ")
    if reading is None:
        return "running"  # before dpl.init(), or a program that never calls it
    return "compute" if reading.account == "update" else reading.account
