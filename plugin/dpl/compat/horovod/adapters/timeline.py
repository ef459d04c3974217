"""Writes Horovod's timeline: rank 0's operations as dpl traces them, with Horovod's labels."""

import os
import time
from typing import TYPE_CHECKING, Any

from dpl.compat.horovod.adapters.handles import Channel
from dpl.compat.horovod.adapters.session import Session
from dpl.tracing import Described

if TYPE_CHECKING:
    from dpl.profiling.spans import Span
    from dpl.profiling.timeline import Timeline

_allowed = False
_writing: "Timeline | None" = None


def follow_environment(session: Session, mark_cycles: bool) -> None:
    global _allowed
    path = os.environ.get("HOROVOD_TIMELINE", "")
    _allowed = bool(path)
    if path not in ("", "DYNAMIC"):
        start(session, path, mark_cycles)


def start(session: Session, path: str, mark_cycles: bool) -> None:
    global _writing
    if not _allowed:
        raise ValueError("start_timeline() needs HOROVOD_TIMELINE=DYNAMIC when hvd.init() runs")
    stop()
    if session.scheduler.rank == 0:
        from dpl.profiling.timeline import Timeline  # only for those who ask

        name, now = "start_time_since_epoch_in_micros", time.time_ns() // 1000
        first = {"ph": "M", "name": "process_name", "pid": 0, "args": {name: now}}
        _writing = Timeline(path, _Rows(mark_cycles), [first])


def stop() -> None:
    global _writing
    if _writing is not None:
        _writing.close()
    _writing = None


def _label_and_phase(header: Described) -> tuple[str, str]:
    if isinstance(header.channel, Channel):
        kind, name = header.channel
        return f"{kind}.{name or 'noname'}", kind.upper()
    if header.kind == "bucket" and isinstance(header.channel, tuple):
        return f"allreduce.bucket.{header.channel[-1]}", "ALLREDUCE"
    if header.kind.startswith("hvd.DistributedOptimizer"):
        return "allreduce.gradients", "ALLREDUCE"
    kind = header.kind.removeprefix("hvd.")
    return kind, kind.upper()


class _Rows:
    """Turns spans into the timeline's events, with one row for each name."""

    def __init__(self, mark_cycles: bool) -> None:
        self._mark_cycles, self._start = mark_cycles, time.monotonic_ns()
        self._rows: dict[str, int] = {}

    def __call__(self, span: "Span") -> list[dict[str, Any]]:
        kind, _, header, announced = span.activity
        if kind != "transfer" or header is None:
            return []
        label, phase = _label_and_phase(header)
        events: list[dict[str, Any]] = []
        if (row := self._rows.get(label)) is None:
            row = self._rows[label] = len(self._rows) + 1
            events.append({"ph": "M", "name": "process_name", "pid": row, "args": {"name": label}})
        moments = (announced or span.begin, span.begin, span.end)
        given, begun, ended = (max(0, moment - self._start) // 1000 for moment in moments)
        for name, begin, end in (f"NEGOTIATE_{phase}", given, begun), (phase, begun, ended):
            events.append({"ph": "X", "name": name, "pid": row, "ts": begin, "dur": end - begin})
        if self._mark_cycles:
            events.append({"ph": "i", "name": "CYCLE_START", "pid": 0, "ts": begun, "s": "g"})
        return events
