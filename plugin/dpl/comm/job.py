"""Knows this process's place in the job, and sends notices to the other ranks, past shutdown()."""

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from dpl.errors import DplError
from dpl_launcher.runtime import reporting
from dpl_launcher.runtime.mpi_start import LaunchError, start_mpi

if TYPE_CHECKING:
    from mpi4py import MPI


class _Farewell(NamedTuple):
    last_words: dict[Any, Any]


class JobInfo:
    """A world of one, until `spread_over` makes it more."""

    def __init__(self) -> None:
        self.comm: MPI.Intracomm | None = None
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        self.hosts = [0]  # for each rank, the lowest rank on its host
        self.host_names = [socket.gethostname()]
        self.oversubscribed = False  # more ranks than cores on this host
        self.cut_short = False  # a shutdown() has left some round unfinished
        self.exited: dict[int, dict[Any, Any]] = {}  # on rank 0, with each one's last words
        self.last_words: dict[Any, Any] = {}  # go to rank 0 when this process ends
        self.on_last_words: Callable[[dict[int, Any]], None] | None = None  # gets all, by rank
        self.pid = os.getpid()
        self._neighbours: dict[int, psutil.Process] = {}
        self._sending: list[MPI.Request] = []
        self._receiving: list[tuple[int, MPI.Request]] = []
        self._lock = threading.Lock()

    def spread_over(self, world: "MPI.Intracomm") -> None:
        from mpi4py import MPI

        self.comm, self._mail = world.Dup(), world.Dup()
        self.rank, self.size = world.rank, world.size
        nearby = world.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        self.local_rank, self.local_size = nearby.rank, nearby.size
        pid_namespace = os.readlink("/proc/self/ns/pid")
        local = nearby.allgather((self.rank, self.pid, pid_namespace, os.sched_getaffinity(0)))
        nearby.Free()
        self.oversubscribed = len(set().union(*(cores for *_, cores in local))) < len(local)
        for rank, pid, namespace, _ in local:
            if rank != self.rank and namespace == pid_namespace:
                self._neighbours[rank] = psutil.Process(pid)
        places = self.comm.allgather((local[0][0], socket.gethostname()))
        self.hosts = [host for host, _ in places]
        self.host_names = [name for _, name in places]
        atexit.register(self._say_farewell)

    @property
    def finalized(self) -> bool:
        """Has the script ended MPI itself?"""
        return self.comm is not None and sys.modules["mpi4py.MPI"].Is_finalized()

    def tell_all(self, message: Any) -> None:
        """Sends without waiting. Meant for rare events: it costs a message to each rank."""
        with self._lock:
            self._sending += [
                self._mail.isend(message, peer) for peer in range(self.size) if peer != self.rank
            ]

    def take_messages(self) -> list[tuple[int, Any]]:
        if self.comm is None:
            return []
        from mpi4py import MPI

        messages, status = [], MPI.Status()
        with self._lock:
            self._sending = [request for request in self._sending if not request.Test()]
            # A probe may only move a message along, and leave it for the next one to find.
            while found := self._mail.improbe(status=status) or self._mail.improbe(status=status):
                self._receiving.append((status.source, found.irecv()))
            # Never a blocking receive: the sender of a long message may be busy, or stopped.
            unfinished: list[tuple[int, MPI.Request]] = []
            for peer, request in self._receiving:
                behind = any(peer == earlier for earlier, _ in unfinished)
                done, message = (False, None) if behind else request.test()
                if not done:
                    unfinished.append((peer, request))
                elif isinstance(message, _Farewell):
                    self.exited[peer] = message.last_words
                else:
                    messages.append((peer, message))
            self._receiving = unfinished
        return messages

    def dead_ranks(self) -> list[int]:
        """Lists this host's ranks whose process has ended. The launcher watches the other hosts."""
        return [rank for rank, process in self._neighbours.items() if not _is_alive(process)]

    def _say_farewell(self) -> None:
        """Stays until all ranks end, as MPI's finalisation would, but asleep and reading mail."""
        if os.getpid() != self.pid or self.finalized:
            return
        with self._lock:
            self._sending += [
                self._mail.isend(_Farewell({} if peer else self.last_words), peer)
                for peer in range(self.size)
                if peer != self.rank
            ]
        if reporting.has_failed():  # dpl-run ends the others, and soon this rank
            return
        nap = 0.0005
        while len(self.exited) < self.size - 1 or self._sending:
            if self.dead_ranks():
                break
            time.sleep(nap)
            nap = min(0.05, nap * 1.2)
            self.take_messages()
        if self.rank == 0 and self.on_last_words is not None:
            self.on_last_words({0: self.last_words, **self.exited})


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@cache
def this_job() -> JobInfo:
    job = JobInfo()
    try:
        world = start_mpi()
    except LaunchError as error:
        raise DplError(str(error)) from None
    if world is not None:
        job.spread_over(world)
    return job
