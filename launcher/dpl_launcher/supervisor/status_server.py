"""Answers `dpl-run --status` for the job that this process runs.

It listens on a Unix socket in Linux's abstract namespace. That is no network port and no file, and
it vanishes with this process, however that ends. Such a socket has no permissions, so each side
asks the kernel which user is at the other end.

A viewer only connects and reads: "job", with the command and the ranks, and then a "status" from
each agent that answers.
"""

import contextlib
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, Message
from dpl_launcher.supervisor.rank_state import RankState

_CREDENTIALS = struct.Struct("iII")  # process, user, group


def list_jobs() -> dict[str, int]:
    """Returns the addresses of this user's jobs, with their process ids. It contacts none."""
    with open("/proc/net/unix", errors="replace") as sockets:
        pattern = rf" @(dpl-run/{os.geteuid()}/([0-9]{{1,9}})/[0-9a-f]+)$"
        return {f"\0{name}": int(pid) for name, pid in re.findall(pattern, sockets.read(), re.M)}


def is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class StatusServer:
    def __init__(
        self, loop: EventLoop, command: str, ranks: Callable[[], Sequence[RankState]], node: int
    ) -> None:
        """`ranks` gives those that run now. On any `node` but 0, they are only this host's."""
        self._loop, self._ranks = loop, ranks
        self._job: Message = {"command": command, "folder": os.getcwd(), "node": node}
        self._began = time.monotonic()
        self._viewers: list[Link] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        # A job runs all the same where a sandbox forbids such sockets.
        with contextlib.suppress(OSError):
            # The random part keeps another user from taking the name first.
            self._listener.bind(f"\0dpl-run/{os.geteuid()}/{os.getpid()}/{os.urandom(8).hex()}")
            self._listener.listen()
            loop.watch(self._listener.fileno(), self._admit)

    def close(self) -> None:
        for viewer in list(self._viewers):
            self._drop(viewer)
        self._loop.forget(self._listener.fileno())
        self._listener.close()

    def _admit(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except OSError:
            return
        if not is_own_user(connection):
            connection.close()
            return
        viewer = Link(connection)
        viewer.never_block(self._loop)
        self._viewers.append(viewer)
        self._loop.watch(connection.fileno(), partial(self._drop, viewer))
        ranks = self._ranks()
        listed = [(rank.number, rank.host, rank.link is not None) for rank in ranks]
        viewer.send("job", **self._job, seconds=time.monotonic() - self._began, ranks=listed)
        for rank in ranks:
            rank.ask_for_status(partial(self._pass_on, rank.number))

    def _pass_on(self, rank: int, status: Message) -> None:
        for viewer in self._viewers:
            viewer.send(rank=rank, **status)

    def _drop(self, viewer: Link) -> None:
        self._viewers.remove(viewer)
        self._loop.forget(viewer.socket.fileno())
        viewer.socket.close()
