"""Ties processes to their parents, so that none outlives the job."""

import contextlib
import ctypes
import errno
import os
import signal
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# These remove their parent's shared memory and semaphores once it is gone, and then exit.
_RESOURCE_TRACKERS = ("multiprocessing.resource_tracker", "torch_shm_manager")

_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Makes this process the parent of descendants that lose theirs, even after setsid."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(signal_number: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal_number), 0, 0, 0)


def look_at(pid: int) -> tuple[str, str]:
    """Returns a process's name, and whether it is "running", "stopped" or "gone"."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as stat:
            name, _, rest = stat.read().partition("(")[2].rpartition(") ")
    except OSError:  # /proc may hide another user's process
        try:
            os.kill(pid, 0)
        except OSError as error:
            return "", "gone" if isinstance(error, ProcessLookupError) else "running"
        return "", "running"
    return name, {"T": "stopped", "Z": "gone", "X": "gone"}.get(rest[:1], "running")


def children(pid: int) -> list[int]:
    """Returns the children of a process's main thread, without reading all the host's processes."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/children") as listing:
        return list(map(int, listing.read().split()))
    return []


def resume(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGCONT)


def limit_reached() -> str:
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    shown = "unlimited" if limit == resource.RLIM_INFINITY else limit
    return f"the limit on processes is reached (`ulimit -u` is {shown}; a cgroup may set pids.max)"


def why_no_process(error: OSError) -> str:
    """Explains the failure to start a process."""
    if error.errno == errno.EAGAIN:
        return f"fork failed, since {limit_reached()}"
    if error.errno == errno.EMFILE:
        return "the limit on open files is reached (`ulimit -n`)"
    return error.strerror or str(error)


def shell_status(code: int) -> int:
    """Turns Python's exit code into a shell's: a death by signal N is 128 + N rather than -N."""
    return 128 - code if code < 0 else code


def end_descendants(patience: float = 0) -> None:
    """Kills and reaps every descendant that has not ended by itself after `patience` seconds."""
    if wait_for_descendants(patience):
        return
    import psutil

    # The repeats catch late forks.
    for spared, seconds in [(_RESOURCE_TRACKERS, 0.3)] + [((), 0.1)] * 30:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(name in word for name in spared for word in process.cmdline()):
                    process.resume()  # it was frozen with its rank
                else:
                    process.kill()
        if wait_for_descendants(seconds):
            return


def wait_for_descendants(seconds: float) -> bool:
    """Reaps descendants for up to `seconds`, and returns whether all are gone."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.003)
