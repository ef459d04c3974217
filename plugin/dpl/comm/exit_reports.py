"""Compares what the ranks report when the job ends.

Ranks end at different times, so this is no collective: rank 0 gets each rank's report with its
farewell (job.py).
"""

from collections.abc import Callable
from typing import Any

from dpl.comm.gpu.exits import end_process
from dpl.comm.job import this_job
from dpl.errors import DplError

# By topic. Each gets that part of every global rank's report, and may raise or warn.
readers: dict[str, Callable[[dict[int, Any]], None]] = {}


def on(topic: str) -> dict[Any, Any]:
    """Returns the part of this rank's report on a topic, for the caller to fill."""
    part: dict[Any, Any] = this_job().exit_report.setdefault(topic, {})
    return part


def listen() -> None:
    this_job().on_exit_reports = _read


def _read(by_rank: dict[int, dict[str, Any]]) -> None:
    try:
        for topic, read in readers.items():
            read({rank: report.get(topic, {}) for rank, report in sorted(by_rank.items())})
    except DplError as error:
        end_process(error)
