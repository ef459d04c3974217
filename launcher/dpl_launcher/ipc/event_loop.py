"""Runs callbacks for descriptors and signals. Importing asyncio would slow every rank's start."""

import os
import signal
import time
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector

TICK = 0.05  # seconds between looks at what no descriptor announces
_SERVING_PER_LOOKING = 20


class EventLoop:
    def __init__(self) -> None:
        self._selector = DefaultSelector()
        self._callbacks: dict[int, dict[int, Callable[[], object]]] = {}  # by descriptor and event
        self._always_ready: set[int] = set()  # regular files, which epoll refuses
        self._signals: dict[int, Callable[[int], object]] = {}
        self._served_until = time.monotonic()
        self._wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.watch(self._wakeup, self._dispatch_signals)

    def watch(self, fd: int, callback: Callable[[], object], write: bool = False) -> None:
        self._set(
            fd, self._callbacks.get(fd, {}) | {EVENT_WRITE if write else EVENT_READ: callback}
        )

    def forget(self, fd: int, only_writing: bool = False) -> None:
        callbacks = self._callbacks.get(fd, {})
        if not only_writing:
            self._set(fd, {})
        elif EVENT_WRITE in callbacks:
            self._set(fd, {event: call for event, call in callbacks.items() if event == EVENT_READ})

    def on_signal(self, number: int, callback: Callable[[int], object]) -> None:
        """Has `run_once` call back for a signal, so never in the middle of other code."""
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)

    def run_once(self, timeout: float | None) -> None:
        selected = self._selector.select(0 if self._always_ready else timeout)
        ready = [(key.fd, events) for key, events in selected]
        ready += [(fd, EVENT_READ | EVENT_WRITE) for fd in self._always_ready]
        due = [
            (fd, event, callback)
            for fd, events in ready
            for event, callback in self._callbacks[fd].items()
            if event & events
        ]
        for fd, event, callback in due:
            if self._callbacks.get(fd, {}).get(event) is callback:  # an earlier one may forget it
                callback()

    def run_spell(self, longest: float = TICK) -> None:
        """Serves one event or more, for a caller that looks at every rank between two calls.

        The longer that look took, the longer the spell. So N messages cost no N looks.
        """
        began = time.monotonic()
        end = began + min(longest, _SERVING_PER_LOOKING * (began - self._served_until))
        self.run_once(longest)
        while (left := end - time.monotonic()) > 0.001:  # the selector knows no shorter wait
            self.run_once(left)
        self._served_until = time.monotonic()

    def run_until(self, condition: Callable[[], bool], seconds: float) -> None:
        self._served_until = time.monotonic()
        deadline = self._served_until + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self.run_spell(min(left, TICK))

    def _set(self, fd: int, callbacks: dict[int, Callable[[], object]]) -> None:
        if self._callbacks.pop(fd, None) and fd not in self._always_ready:
            self._selector.unregister(fd)
        self._always_ready.discard(fd)
        if callbacks:
            self._callbacks[fd] = callbacks
            try:
                self._selector.register(fd, sum(callbacks))
            except PermissionError:
                self._always_ready.add(fd)

    def _dispatch_signals(self) -> None:
        for number in os.read(self._wakeup, 256):
            if callback := self._signals.get(number):
                callback(number)
