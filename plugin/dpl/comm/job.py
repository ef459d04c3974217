"""Knows this process's place in the job, and sends notices to the other ranks, past shutdown()."""

import atexit
import logging
import math
import multiprocessing.util
import os
import socket
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from dpl.comm.peers.base import Peers
from dpl.comm.peers.bulletin import Bulletin
from dpl.comm.peers.joining import GivenStore, find_peers
from dpl.errors import DplError
from dpl.messages import ForeignBytes
from dpl_launcher.runtime import env_vars, reporting
from dpl_launcher.runtime.mpi.start import LaunchError

_SECONDS_FOR_CULPRIT = 3.0
_SECONDS_FOR_LAST_MAIL = 5.0
_log = logging.getLogger(__name__)


class _Farewell(NamedTuple):
    has_report: bool = False  # only the one that is sent to rank 0 alone
    report: Any = None


class ExitCheck(NamedTuple):
    """Each rank calls `report` as it ends. Rank 0 then calls `compare` on all, by rank."""

    report: Callable[[], Any] = lambda: None
    compare: Callable[[dict[int, Any]], object] = lambda _: None


class OfferedValue(NamedTuple):
    """See engine/offers.py."""

    key: Hashable
    value: int


class JobInfo:
    """A world of one, unless it has `peers`."""

    def __init__(self, peers: Peers | None = None) -> None:
        self.peers = peers
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        self.hosts = [0]  # for each rank, the lowest rank on its host
        self.host_names = [socket.gethostname()]
        self.oversubscribed = False  # more ranks than cores on this host
        self.cut_short = False  # a shutdown() has left some round unfinished
        self.blamed: set[int] = set()  # the ranks whose loss has broken a group here
        self.exited: dict[int, Any] = {}  # on rank 0, with each one's exit report
        self.exit_check = ExitCheck()
        # By session, then rank. A quick rank's may come before this one has begun that session.
        self.notices: dict[int, dict[int, Any]] = {}
        self.offers: dict[Hashable, int] = {}
        self.pid = os.getpid()
        self._ended = False
        if peers is not None:
            self._bulletin = Bulletin(peers, min(env_vars.stall_limits()))
            self.rank, self.size = peers.rank, peers.size
            self.hosts, self.host_names = peers.hosts, peers.host_names
            self.local_rank = sorted(peers.local).index(self.rank)
            self.local_size = len(peers.local)
            cores = frozenset().union(*(process.cores for process in peers.local.values()))
            self.oversubscribed = len(cores) < self.local_size

    @property
    def network(self) -> str:
        """The name of the backend that runs between hosts."""
        return self.peers.network if self.peers else "mpi"

    @property
    def finalized(self) -> bool:
        """Is the mail closed, as when the script has ended MPI itself?"""
        return self._ended or (self.peers is not None and self.peers.finalized)

    def tell_all(self, message: Any) -> None:
        """Sends without waiting. Meant for rare events: it costs a message to each rank."""
        self._bulletin.post(message)

    def take_messages(self) -> list[tuple[int, Any]]:
        messages = []
        for peer, message in self._bulletin.read() if self.peers else ():
            if isinstance(message, OfferedValue):
                self.offers[message.key] = message.value
            elif not isinstance(message, _Farewell):
                messages.append((peer, message))
            elif self.rank != 0 or message.has_report:
                self.exited[peer] = message.report
        return messages

    def dead_ranks(self) -> list[int]:
        return self.peers.dead() if self.peers else []

    def say_farewell(self) -> None:
        """Stays until all ranks end, as MPI's finalisation would, but asleep and reading mail."""
        if self.peers is None or os.getpid() != self.pid or self.finalized:
            return
        self._ended, report = True, self.exit_check.report()
        # In this order, since rank 0 stops relaying posts once it has everybody's report.
        self.tell_all(_Farewell())
        if self.rank != 0:
            self.peers.send([0], _Farewell(True, report))
        failed = reporting.has_failed()  # then the launcher ends the others
        try:
            if not failed:
                self._read_mail_while(self._others_remain, math.inf)
        except ForeignBytes as error:
            _log.error("dpl: %s", error)
            failed = True
        self._bulletin.close()
        if not failed:
            self.peers.finish_sending()
            self._read_mail_while(lambda peers: peers.in_transit, _SECONDS_FOR_LAST_MAIL)
        self.peers.close(failed)
        if failed and not reporting.supervised():
            # torchrun and mp.spawn show the error of the first process to end.
            self.peers.await_death(self.blamed, _SECONDS_FOR_CULPRIT)
        if not failed and self.rank == 0:
            self.take_messages()
            reports = sorted({0: report, **self.exited}.items())
            self.exit_check.compare({rank: each for rank, each in reports if each is not None})

    def _read_mail_while(self, condition: Callable[[Peers], bool], seconds: float) -> None:
        assert self.peers is not None
        nap, limit = 0.0005, time.monotonic() + seconds
        while condition(self.peers) and time.monotonic() < limit:
            time.sleep(nap)
            nap = min(0.05, nap * 1.2)
            self.take_messages()

    def _others_remain(self, peers: Peers) -> bool:
        dead = peers.dead()
        # With rank 0, the mail itself may have gone.
        return 0 not in dead and len(self.exited.keys() | dead) < self.size - 1


_job: JobInfo | None = None


def this_job() -> JobInfo:
    return _job or join_job()


def join_job(given: GivenStore | None = None) -> JobInfo:
    """Joins the job that the launcher or torch describes. A process joins only one of several."""
    global _job
    if _job is not None and _job.size > 1:
        return _job
    try:
        peers = find_peers(given)
    except LaunchError as error:
        raise DplError(str(error)) from None
    if _job is None or peers is not None:
        _job = JobInfo(peers)
        at_exit(_job.say_farewell)
    return _job


def at_exit(hook: Callable[[], None]) -> None:
    """Runs a hook when this process ends, the last one first. It may be run twice."""
    atexit.register(hook)
    # A process that multiprocessing has forked skips the usual exit hooks.
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, hook, exitpriority=-1000)
