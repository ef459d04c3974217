"""Feeds a rank's standard input, and gives back lines that a debugger needs instead."""

import contextlib
import os
from collections.abc import Callable

from dpl_launcher.ipc.event_loop import EventLoop


class RankInput:
    def __init__(self, loop: EventLoop, pipe: int, ask_for_more: Callable[[], None]) -> None:
        self._loop = loop
        self._pipe = pipe
        self._ask_for_more = ask_for_more
        self._unwritten = b""
        # Opened anew, since the rank's own end must go on blocking.
        self._reader = os.open(f"/proc/self/fd/{pipe}", os.O_RDONLY | os.O_NONBLOCK)
        ask_for_more()

    def feed(self, data: bytes) -> None:
        """Passes `data` on. Nothing at all is the end of the input."""
        self._unwritten = data
        if data:
            self._loop.watch(self._pipe, self._write, write=True)
        else:
            os.close(self._pipe)

    def take_back_line(self) -> bytes:
        """Removes and returns the first line that the rank has not read, or what there is of it."""
        line = bytearray()
        with contextlib.suppress(BlockingIOError):
            while byte := os.read(self._reader, 1):
                line += byte
                if byte == b"\n":
                    return bytes(line)
        rest, newline, self._unwritten = self._unwritten.partition(b"\n")
        return bytes(line + rest + newline)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._unwritten = self._unwritten[os.write(self._pipe, self._unwritten) :]
        if not self._unwritten:
            self._loop.forget(self._pipe)
            self._ask_for_more()
