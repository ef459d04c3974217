"""Runs the parts one after another, within the time that there is."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_check import commands
from gpu_check.machine import Machine
from gpu_check.report import Report, Row, Verdict

_LEAST_SECONDS = 15  # less would go on starting the ranks


class Part(NamedTuple):
    number: int
    title: str
    share: int  # of the time. With none, it gets what is left, and need not finish.
    run: Callable[[Machine, float], commands.Finished]
    judge: Callable[[Machine, str], tuple[Verdict, str]]  # from the log, with the detail


def _outcome(part: Part, status: int | None, verdict: Verdict, detail: str) -> tuple[Verdict, str]:
    """Weighs the log's verdict against the way in which the command has ended."""
    if status is None:
        excused = not part.share and verdict is not Verdict.FAILED
        return Verdict.UNFINISHED if excused else Verdict.FAILED, f"out of time; {detail}"
    if status and verdict is not Verdict.FAILED:
        return Verdict.FAILED, f"exit status {status}; {detail}"
    return Verdict.FAILED if verdict is Verdict.UNFINISHED else verdict, detail


def run_parts(parts: Sequence[Part], machine: Machine, seconds: float, report: Report) -> None:
    """Each part gets its share of the time, and whatever those before it have left."""
    end, shares = time.monotonic() + seconds, sum(part.share for part in parts)
    for index, part in enumerate(parts):
        title, start = f"{part.number}. {part.title}", time.monotonic()
        reserved = seconds * sum(later.share for later in parts[index + 1 :]) / (shares or 1)
        limit = end - reserved - start
        if limit < _LEAST_SECONDS and not part.share:
            report.add(Row(title, Verdict.UNFINISHED, 0, "no time was left to start it"))
            continue
        print(f"{title} ...", flush=True)
        status, log = part.run(machine, limit)
        report.log(title, log)
        verdict, detail = _outcome(part, status, *part.judge(machine, log))
        report.add(Row(title, verdict, time.monotonic() - start, detail))
    if any(row.verdict is Verdict.UNFINISHED for row in report.rows):
        report.note(
            "The time ran out in parts that CI runs on the mocks. What they did not reach is NOT "
            "checked on this GPU: run them again with --parts, or give more --minutes."
        )
