"""Raises the limit on open files, and names the limits that are too low for a job."""

import contextlib
import os
import resource

from dpl_launcher.errors import LaunchError


def ample_descriptors(ranks: int) -> int:
    """Returns a number of open files that is plenty for any process of a job."""
    return 8 * ranks + 1024


def daemons_descriptors(local_ranks: int) -> int:
    """Returns how many mpiexec's daemon needs: three pipes and a socket for each of its ranks."""
    return 4 * local_ranks + 20


def raise_descriptor_limit(ranks: int) -> None:
    """Stops short of the hard limit, since some programs loop over all possible descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(max(soft, ample_descriptors(ranks)), hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_descriptors(needed: int) -> None:
    if (hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < needed:
        raise LaunchError(too_few_descriptors(needed, hard))


def too_few_descriptors(needed: int, hard: int | str) -> str:
    return f"this job needs {needed} open files, but the hard limit (ulimit -Hn) is {hard}"


def require_processes(needed: int) -> None:
    """Checks beforehand, since Hydra hangs without a word if it cannot fork."""
    soft, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if soft == resource.RLIM_INFINITY or user == 0:
        return
    running = 0
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (threads := os.stat(f"/proc/{pid}/task")).st_uid == user:
                running += threads.st_nlink - 2
    if running + needed > soft:
        raise LaunchError(
            f"this job needs {needed} more processes here, but the limit (ulimit -u) is {soft}, "
            f"and your processes and threads take {running}"
        )
