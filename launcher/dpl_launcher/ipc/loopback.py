"""Confines mpiexec's listening sockets to loopback, for a job on one host.

Hydra and Open MPI listen on all addresses, and have no option against that. But a socket can be
tied to a device after the fact, by any process that holds a copy of it. That needs Linux 5.7.
"""

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Iterator

_SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 434, 438  # on every architecture; Python wraps only the first

_libc = ctypes.CDLL(None)


def confine_inherited() -> None:
    """For the socket that Hydra leaks to its ranks. Works where `confine_above` is not allowed."""
    for fd in _sockets_of("self"):
        _tie(os.dup(fd))


def confine_above(agent: socket.socket) -> None:
    """Confines the processes between this one and the agent at the other end of a Unix socket."""
    (pid,) = struct.unpack("i", agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
    line = []
    with contextlib.suppress(OSError):
        while pid > 1 and pid != os.getpid():
            line.append(pid)
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    if pid == os.getpid():  # or they are not ours to touch
        for descendant in line:
            _confine(descendant)


def _confine(pid: int) -> None:
    """Does nothing where the kernel or a container forbids copying another's descriptors."""
    if (process := _libc.syscall(_SYS_PIDFD_OPEN, pid, 0)) < 0:
        return
    for fd in _sockets_of(str(pid)):
        if (copy := _libc.syscall(_SYS_PIDFD_GETFD, process, fd, 0)) >= 0:
            _tie(copy)
    os.close(process)


def _sockets_of(process: str) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{process}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process}/fd/{name}").startswith("socket:"):
                    yield int(name)


def _tie(copy: int) -> None:
    with contextlib.suppress(OSError), socket.socket(fileno=copy) as held:
        listens = held.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if listens and held.family in (socket.AF_INET, socket.AF_INET6):
            held.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
