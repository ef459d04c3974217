"""Keeps each rank's output in files of its own, for --output-filename."""

import os
import threading
from collections.abc import Iterable
from functools import partial

from dpl_launcher.errors import LaunchError
from dpl_launcher.supervisor.streams.spool import Spool

_TIME_TO_OPEN = 2.0  # after that, the job starts, and a failure to open is only a warning


class RankFiles:
    """All calls to the disk are made by the spool's thread."""

    def __init__(self, folder: str, width: int) -> None:
        self.spool = Spool(f"the files in {folder}")
        self._folder = folder
        self._width = width
        self._files: dict[tuple[int, int], tuple[int, str]] = {}

    def open(self, ranks: Iterable[int]) -> None:
        opened, earlier = threading.Event(), len(self.spool.failures)
        self.spool.submit(partial(self._open, ranks))
        self.spool.submit(opened.set)
        if opened.wait(_TIME_TO_OPEN) and len(self.spool.failures) > earlier:
            path, error = self.spool.failures.pop()
            raise LaunchError(f"cannot write {path}: {error.strerror}")

    def write(self, rank: int, stream: int, data: bytes) -> None:
        self.spool.submit(partial(self._write, rank, stream, data), len(data))

    def _open(self, ranks: Iterable[int]) -> None:
        try:
            for rank in ranks:
                if (rank, 2) not in self._files:
                    folder = os.path.join(self._folder, f"rank.{rank:0{self._width}}")
                    os.makedirs(folder, exist_ok=True)
                    for stream, name in ((1, "stdout"), (2, "stderr")):
                        path = os.path.join(folder, name)
                        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
                        self._files[rank, stream] = fd, path
        except OSError as error:
            self.spool.note_failure(error.filename, error)

    def _write(self, rank: int, stream: int, data: bytes) -> None:
        if file := self._files.get((rank, stream)):
            self.spool.write_now(file[0], data, file[1])
