"""Shared-memory files that an MPI library removes only when it is finalised."""

import contextlib
import os
import re
from collections.abc import Iterable

_MPI_SEGMENT = re.compile(r" (/dev/shm/(?:mpich_|sm_segment\.|vader_segment\.|ucx_shm_)\S+)$", re.M)


def mpi_segments(pid: int) -> set[str]:
    """The files of that kind which a live process has mapped."""
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as maps:
            return set(_MPI_SEGMENT.findall(maps.read()))
    except OSError:
        return set()


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
