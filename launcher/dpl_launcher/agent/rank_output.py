"""Relays one of a rank's output streams, no faster than dpl-run gets rid of it.

dpl-run gives credit for what it has room for. Without credit the pipe fills, and the rank waits in
its own write, as it would with no launcher.
"""

import contextlib
import fcntl
import os
import select
from collections.abc import Callable

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import OUTPUT_WINDOW

_TERMINALS_CAPACITY = 1 << 17
_TAIL = 8192


class RankOutput:
    def __init__(self, loop: EventLoop, fd: int, send: Callable[[bytes], None]) -> None:
        self.tail = b""  # the last of what it has relayed
        self._loop = loop
        self._fd: int | None = fd
        self._send = send
        self._credit = 0
        self.add_credit(OUTPUT_WINDOW)

    @property
    def is_held_back(self) -> bool:
        if self._fd is None or self._credit > 0:
            return False
        return bool(select.select([self._fd], [], [], 0)[0])

    def add_credit(self, size: int) -> None:
        self._credit += size
        if self._fd is not None and self._credit > 0:
            self._loop.watch(self._fd, self._relay)

    def flush(self, last_words: bool) -> None:
        """Relays what has been written so far. A rank's `last_words` need no credit."""
        if self._fd is None:
            return
        left = _TERMINALS_CAPACITY  # a child may go on writing for ever
        with contextlib.suppress(OSError):
            left = max(left, fcntl.fcntl(self._fd, fcntl.F_GETPIPE_SZ))
        while left > 0 and (last_words or self._credit > 0) and (size := self._relay()):
            left -= size

    def close(self) -> None:
        if self._fd is not None:
            self._loop.forget(self._fd)
            self._fd = None

    def _relay(self) -> int:
        assert self._fd is not None
        try:
            data = os.read(self._fd, OUTPUT_WINDOW // 2)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal says that its last writer is gone
            data = b""
        if not data:
            self.close()
            return 0
        self._send(data)
        self.tail = (self.tail + data)[-_TAIL:]
        self._credit -= len(data)
        if self._credit <= 0:
            self._loop.forget(self._fd)
        return len(data)
