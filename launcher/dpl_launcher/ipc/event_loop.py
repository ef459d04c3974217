"""Runs callbacks for descriptors and signals. Importing asyncio would slow every rank's start."""

import os
import selectors
import signal
import time
from collections.abc import Callable

TICK = 0.05  # seconds between looks at what no descriptor announces


class EventLoop:
    def __init__(self) -> None:
        self._selector = selectors.PollSelector()  # unlike epoll, poll accepts regular files
        self._signals: dict[int, Callable[[int], object]] = {}
        self._wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.watch(self._wakeup, self._dispatch_signals)

    def watch(self, fd: int, callback: Callable[[], object], write: bool = False) -> None:
        self.forget(fd)
        self._selector.register(
            fd, selectors.EVENT_WRITE if write else selectors.EVENT_READ, callback
        )

    def forget(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def on_signal(self, number: int, callback: Callable[[int], object]) -> None:
        """Has `run_once` call back for a signal, so never in the middle of other code."""
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)

    def run_once(self, timeout: float | None) -> None:
        for key, _ in self._selector.select(timeout):
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may forget it
                key.data()

    def run_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self.run_once(min(left, TICK))

    def _dispatch_signals(self) -> None:
        for number in os.read(self._wakeup, 256):
            if callback := self._signals.get(number):
                callback(number)
