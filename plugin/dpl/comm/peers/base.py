"""What a rank knows of the other ranks' processes, and its mail to them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import psutil


class Process(NamedTuple):
    pid: int
    namespace: str  # a pid means something only within it
    cores: frozenset[int]

    @classmethod
    def own(cls) -> "Process":
        return cls(
            os.getpid(), os.readlink("/proc/self/ns/pid"), frozenset(os.sched_getaffinity(0))
        )


class Peers(ABC):
    """Lasts as long as the process. Any thread may call it, and only `close` blocks."""

    network: str  # the backend that runs between hosts

    def __init__(
        self, rank: int, hosts: list[int], host_names: list[str], local: dict[int, Process]
    ) -> None:
        """`hosts` has, for each rank, the lowest rank on its host. `local` is this host's."""
        self.rank, self.size, self.hosts, self.host_names = rank, len(hosts), hosts, host_names
        self.local = local
        self._neighbours = {
            peer: _find(process.pid)
            for peer, process in local.items()
            if peer != rank and process.namespace == local[rank].namespace
        }

    @abstractmethod
    def send(self, peers: Iterable[int], message: Any) -> None:
        """Each peer gets this rank's messages in the order in which they were sent."""

    @abstractmethod
    def receive(self) -> list[tuple[int, Any]]:
        """Returns the messages that have come, with their senders."""

    def finish_sending(self) -> None:  # noqa: B027
        """Says that this rank has sent its last message."""

    @property
    @abstractmethod
    def in_transit(self) -> bool:
        """After `finish_sending`: is mail under way that this rank should stay for?"""

    @property
    def finalized(self) -> bool:
        """True if the script has ended the library underneath, or a thread has crashed in it."""
        return False

    def outlast_lost_ranks(self, seconds: float) -> None:  # noqa: B027
        """Keeps the library underneath from ending this process soon after another has died."""

    def dead(self) -> list[int]:
        """Lists the ranks whose process is known to have ended."""
        return self.dead_neighbours()

    def dead_neighbours(self) -> list[int]:
        return [rank for rank, process in self._neighbours.items() if not _is_alive(process)]

    def await_death(self, ranks: Iterable[int], seconds: float) -> None:
        """Waits for those of the ranks that are on this host."""
        processes = filter(None, map(self._neighbours.get, ranks))
        psutil.wait_procs(list(processes), seconds)

    @abstractmethod
    def close(self, failed: bool) -> None:
        """Ends the mail, at exit. Unless this rank has `failed`, the others are ending too."""


def _find(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None


def _is_alive(process: psutil.Process | None) -> bool:
    try:
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
