"""Finds and removes the files that a killed job would leave behind."""

import contextlib
import glob
import os
import re
import signal
import time
from collections.abc import Iterable

_MPI_SEGMENT = re.compile(r"/dev/shm/(?:mpich_|sm_segment\.|vader_segment\.|ucx_shm_)\S+$", re.M)
_HYDRA_FILE = "/tmp/hydra_hwloc_xmlfile_"


def mpi_segments(pid: int) -> set[str]:
    """Returns the shared memory files of a live process, which MPI removes only when finalised."""
    held = _open_files(pid)
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        held.append(maps.read())
    return set(_MPI_SEGMENT.findall("\n".join(held)))


def all_mpi_files() -> set[str]:
    """Returns the shared memory and topology files of all MPI jobs on this host."""
    return {*filter(_MPI_SEGMENT.match, glob.glob("/dev/shm/*")), *glob.glob(f"{_HYDRA_FILE}*")}


def remove_unused(paths: Iterable[str]) -> None:
    """Removes those of this user's files that no process has open or mapped."""
    for path in paths:
        for _ in range(3):  # another agent may be looking at it too
            if _is_unused(path):
                remove([path])
                break
            time.sleep(os.urandom(1)[0] / 50_000)


def _is_unused(path: str) -> bool:
    """Asks for a write lease, which fails if anybody, in any container, has the file."""
    import fcntl

    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's SIGIO would kill us
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return os.fstat(fd).st_uid == os.geteuid()
        finally:
            os.close(fd)
    return False


def hydra_files(daemon: int) -> set[str]:
    """Returns the topology file that Hydra's daemon holds open, and forgets when it aborts."""
    return {path for path in _open_files(daemon) if path.startswith(_HYDRA_FILE)}


def _open_files(pid: int) -> list[str]:
    files = []
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            files.append(os.readlink(link))
    return files


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            if not os.path.isdir(path):
                os.unlink(path)
            elif not os.listdir(path):
                os.rmdir(path)
            else:
                import shutil

                shutil.rmtree(path)
