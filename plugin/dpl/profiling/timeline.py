"""Spans as events of the Chrome trace format, and a timeline that one process writes by itself."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import partial

from dpl.comm.world import engine
from dpl.profiling import recorder
from dpl.profiling.spans import Span
from dpl.tracing import Kind
from dpl_launcher.runtime.trace_file import Event, TraceFile

Translator = Callable[[Span], Iterable[Event]]
_THREADS_PER_RANK = 1000
_log = logging.getLogger(__name__)


class Events:
    """Translates this rank's spans. Adding `shift` to their times gives the trace's."""

    def __init__(self, shift: int) -> None:
        job = engine().job
        self._shift, self._rank = shift, job.rank
        self._threads: dict[str, int] = {}
        self._process = self._rank + 1  # Perfetto keeps the number 0 for the kernel
        self.labels = [
            self._label("process_name", 0, name=f"rank {job.rank} on {job.host_names[job.rank]}"),
            self._label("process_sort_index", 0, sort_index=job.rank),
        ]

    def _label(self, what: str, thread: int, **args: object) -> Event:
        return {"ph": "M", "name": what, "pid": self._process, "tid": thread, "args": args}

    def __call__(self, span: Span) -> list[Event]:
        kind, thread, *_ = span.activity
        events = []
        if (tid := self._threads.get(thread)) is None:
            tid = self._process * _THREADS_PER_RANK + len(self._threads) % _THREADS_PER_RANK
            self._threads[thread] = tid
            events.append(self._label("thread_name", tid, name=thread))
        # Both ends are rounded alike, so that a span stays inside its parent.
        begin, end = (span.begin + self._shift) // 1000, (span.end + self._shift) // 1000
        category = "update" if kind is Kind.STEP else kind.value
        event: Event = {"ph": "X", "name": span.activity.name, "cat": category}
        event.update(ts=begin, dur=end - begin, pid=self._process, tid=tid)
        if kind is Kind.TRANSFER:
            event["args"] = {"bytes": span.bytes_sent}
        return [*events, event]


class Timeline:
    """Writes this process's spans from now until `close` or exit. Involves no other rank.

    `translate` gives the events for a span, and `first` come before them all.
    """

    def __init__(
        self, path: str | os.PathLike[str], translate: Translator, first: Iterable[Event] = ()
    ) -> None:
        self._file = TraceFile(os.fspath(path), partial(_log.warning, "dpl: %s"))
        self._file.add(list(first))
        self._translate = translate
        recorder.listen(self._write)

    def _write(self, report: recorder.Report) -> None:
        spans = [*report.spans, *report.unfinished] if report.last else report.spans
        self._file.add([event for span in spans for event in self._translate(span)])
        if report.last:
            self._file.close()

    def close(self) -> None:
        recorder.stop_listening(self._write)
