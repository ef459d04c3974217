"""Records while anybody listens, and hands out what has happened several times a second.

So memory stays flat however long the job runs, and a rank that is killed loses only a moment.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dpl import tracing
from dpl.profiling import torch_probes
from dpl.profiling.spans import Span, SpanBuilder
from dpl.tracing import Entry, now

# dpl-run listens for 0.2 s after a failure, so the last report before it still arrives.
_SECONDS_BETWEEN_REPORTS = 0.1
# If the listeners fall this far behind, the script waits for them.
_LONGEST_LOG = 50_000


class Report(NamedTuple):
    spans: list[Span]  # that have ended since the previous report
    unfinished: list[Span]
    last: bool


Listener = Callable[[Report], None]


class _Recorder:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.stopped = threading.Event()
        self._entries: deque[Entry] = deque()
        self._builder = SpanBuilder(now())
        torch_probes.watch_loaders_and_optimizers()
        self._probes = torch_probes.watch_backward_and_updates()
        tracing.set_log(self._log)
        threading.Thread(target=self._keep_reporting, name="dpl-profile", daemon=True).start()

    def detach(self) -> None:
        tracing.set_log(None)
        self._probes.close()

    def _log(self, entry: Entry) -> None:
        self._entries.append(entry)
        if len(self._entries) > _LONGEST_LOG:
            self.report()

    def _keep_reporting(self) -> None:
        while not self.stopped.wait(_SECONDS_BETWEEN_REPORTS):
            self.report()

    def report(self, leaving: Listener | None = None) -> None:
        with _lock:
            builder = self._builder
            for _ in range(len(self._entries)):
                builder.enter(self._entries.popleft())
            spans, unfinished = builder.take_spans(), builder.unfinished(now())
            for listener in self.listeners:
                listener(Report(spans, unfinished, listener == leaving))


_recorder: _Recorder | None = None
_lock = threading.RLock()


def listen(listener: Listener) -> None:
    """Until `stop_listening` or the end of the process. Involves no other rank."""
    global _recorder
    with _lock:
        if _recorder is None:
            _recorder = _Recorder()
            atexit.register(_stop_all)
        _recorder.report()  # what came before is not for this one
        _recorder.listeners.append(listener)


def stop_listening(listener: Listener) -> None:
    """Gives the listener its last report, if it has not had that yet."""
    global _recorder
    with _lock:
        if _recorder is None or listener not in _recorder.listeners:
            return
        _recorder.report(leaving=listener)
        _recorder.listeners.remove(listener)
        if not _recorder.listeners:
            _recorder.detach()
            _recorder.stopped.set()
            _recorder = None
            atexit.unregister(_stop_all)


def _stop_all() -> None:
    while _recorder is not None:
        stop_listening(_recorder.listeners[0])


def _forget_in_child() -> None:
    global _recorder, _lock
    if _recorder is not None:
        _recorder.detach()
    _recorder, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
