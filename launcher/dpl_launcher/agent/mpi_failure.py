"""Finds out, on a rank's own host, why MPI could not start there."""

import os
import re
import resource
import shutil

_SHM = "/dev/shm"
_LITTLE_SPACE = 16 << 20
_NETWORK = re.compile(
    r"unreachable|no route to host|connection (timed out|refused)|no (usable|such) (device|transp)"
    r"|\b(connect|getaddrinfo|ucp_|ucx|fi_|ofi).*(fail|error)",
    re.I,
)


def explain(last_output: bytes) -> str:
    """Returns the cause and its remedy, or "" if neither the host nor MPI's words show one."""
    lines = last_output.decode(errors="replace").splitlines()
    if any("Too many open files" in line for line in lines):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        return (
            f"it ran out of file descriptors (the limit is {soft}, and at most {hard}). "
            "Raise `ulimit -n` on that host"
        )
    if not os.access(_SHM, os.W_OK):
        return f"{_SHM} is missing or read-only. Mount a tmpfs there"
    space = shutil.disk_usage(_SHM)
    if space.total and (space.free < _LITTLE_SPACE or any("No space left" in x for x in lines)):
        return (
            f"{_SHM} is full ({space.free / 2**20:.1f} of {space.total / 2**20:.1f} MiB free). "
            "Clear it or enlarge it; in a container, with --shm-size"
        )
    if any(map(_NETWORK.search, lines)):
        return "the network failed it. Name an interface that joins all hosts with -iface"
    return ""
