"""Writes in a thread, so that a reader or a disk that stands still holds up no supervision.

O_NONBLOCK would not do: it has no effect on a disk, and all programs that share a pipe or a
terminal would get it too.
"""

import os
import queue
import select
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import process_tree

_CAPACITY = 4 << 20
_COST_OF_A_TASK = 400  # bytes, besides its data
_PIECE = 16 << 10  # so that a slow reader shows as progress


class Spool:
    """Runs tasks in order. It takes all that it gets, so the caller must heed `is_full`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.failures: deque[tuple[str, OSError]] = deque()  # the first of each destination
        self.lost = 0  # bytes that could not be written
        self._failed: set[str] = set()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], int]] = queue.SimpleQueue()
        # Each count is changed by one thread only.
        self._given = self._done = self._bytes_given = self._bytes_done = 0
        try:
            threading.Thread(target=self._work, name=f"dpl {name}", daemon=True).start()
        except RuntimeError:
            raise LaunchError(f"cannot start a thread: {process_tree.limit_reached()}") from None

    @property
    def is_idle(self) -> bool:
        return self._given == self._done

    @property
    def is_full(self) -> bool:
        return self.unwritten + (self._given - self._done) * _COST_OF_A_TASK > _CAPACITY

    @property
    def unwritten(self) -> int:
        return self._bytes_given - self._bytes_done

    @property
    def progress(self) -> int:
        return self._done

    def submit(self, task: Callable[[], object], size: int = 0) -> None:
        self._given += 1
        self._bytes_given += size
        self._tasks.put((task, size))

    def write(self, fd: int, data: bytes, destination: str = "") -> None:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            self.submit(partial(self.write_now, fd, piece, destination or self.name), len(piece))

    def write_now(self, fd: int, data: bytes, destination: str) -> None:
        """Blocks, so it is for tasks only."""
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:  # another program has set O_NONBLOCK
                select.select([], [fd], [])
            except OSError as error:
                self.lost += len(data)
                self.note_failure(destination, error)
                return

    def note_failure(self, destination: str, error: OSError) -> None:
        if destination not in self._failed:
            self._failed.add(destination)
            self.failures.append((destination, error))

    def _work(self) -> None:
        while True:
            task, size = self._tasks.get()
            task()
            self._bytes_done += size
            self._done += 1
