"""Passes dpl-run's standard input to one rank, and line by line to a debugger on any rank.

A chunk is read only when the rank's agent asks for more, so a rank that does not read costs no
memory. What it has not read is still the oldest input, so a debugger's line is taken from there.
"""

import os
from collections.abc import Callable

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.supervisor.rank_state import RankState


class StdinForwarder:
    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._reader: RankState | None = None
        self._reader_wants_more = False
        self._debugged: RankState | None = None
        self._on_line: Callable[[bytes], None] | None = None
        self._taking_back = False
        self._unsent = b""
        self._closed = False

    def wanted_by(self, rank: RankState) -> None:
        self._reader, self._reader_wants_more = rank, True
        self.refresh()

    def reserve_for(self, rank: RankState | None) -> None:
        """Keeps new input from all ranks but the one in the debugger."""
        self._debugged, self._on_line = rank, None
        self.refresh()

    def read_line(self, on_line: Callable[[bytes], None]) -> None:
        """Calls back with the next line, which is empty at the end of the input."""
        self._on_line = on_line
        if self._reader and self._reader.link and not self._taking_back:
            self._taking_back = True
            self._reader.send("unread")
        self.refresh()

    def taken_back(self, data: bytes) -> None:
        self._unsent, self._taking_back = data + self._unsent, False
        self.refresh()

    def close(self) -> None:
        self._closed = True
        self.refresh()

    def refresh(self) -> None:
        """Watches standard input only while it is wanted and dpl-run is in the foreground.

        Call it now and then, since the shell may move dpl-run.
        """
        if self._is_wanted() and (b"\n" in self._unsent if self._on_line else self._unsent):
            self._deliver()
        if self._is_wanted() and not _in_background():
            self._loop.watch(0, self._read)
        else:
            self._loop.forget(0)

    def _is_wanted(self) -> bool:
        if self._closed or self._taking_back:
            return False
        may_read = self._debugged is None or self._debugged is self._reader
        return self._on_line is not None or (self._reader_wants_more and may_read)

    def _read(self) -> None:
        if not _in_background():
            try:
                data = os.read(0, 1 << 16)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._unsent += data
            if not data:
                self._deliver()
        self.refresh()

    def _deliver(self) -> None:
        if on_line := self._on_line:
            line, newline, self._unsent = self._unsent.partition(b"\n")
            self._on_line = None
            on_line(line + newline)
        elif self._reader:
            self._reader.send("stdin", self._unsent)
            self._unsent, self._reader_wants_more = b"", False


def _in_background() -> bool:
    """Tells whether dpl-run is a background job, which reading the terminal would suspend."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
