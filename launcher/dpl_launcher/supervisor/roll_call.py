"""Asks the agents now and then whether they, and the processes above them, still run.

A stopped process closes no connection. Each agent has one question open at most, so nothing piles
up while either side stands still.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from dpl_launcher.ipc import process_tree
from dpl_launcher.runtime import deadline_clock
from dpl_launcher.runtime.wording import name_hosts
from dpl_launcher.supervisor.rank_state import RankState, name_ranks

_SHORTEST_INTERVAL = 1.0
_QUESTIONS_PER_SECOND = 200
# An agent on a busy host may be slow. And of a cut link, the ranks or the kernel should tell first.
_TIME_TO_ANSWER = 6.0


class Standstill(NamedTuple):
    what: str
    since: float
    silent_hosts: frozenset[str] = frozenset()
    of_all: bool = False  # as when a scheduler has suspended all but dpl-run


class RollCall:
    def __init__(self, ranks: Sequence[RankState], has_mpiexec: bool) -> None:
        self._ranks = ranks
        self._has_mpiexec = has_mpiexec
        self._interval = max(_SHORTEST_INTERVAL, len(ranks) / _QUESTIONS_PER_SECOND)
        self._next = deadline_clock.now() + self._interval
        self._mpiexec_stopped_since: float | None = None

    def ask(self) -> None:
        now = deadline_clock.now()
        self._next = now + self._interval
        for rank in self._ranks:
            if rank.link and rank.asked_at is None:
                rank.asked_at = now
                rank.send("ping")
        if not (self._has_mpiexec and stopped_starters()):
            self._mpiexec_stopped_since = None
        elif self._mpiexec_stopped_since is None:
            self._mpiexec_stopped_since = now

    def tick(self) -> Standstill | None:
        """Asks if that is due, and returns what stands still."""
        if deadline_clock.now() >= self._next:
            self.ask()
        if silent := silent_ranks(self._ranks):
            numbers = {rank.number for rank in silent}
            heard = {rank.host for rank in self._ranks if rank.number not in numbers}
            hosts = frozenset(rank.host for rank in silent) - heard
            why = "stopped, or the host is down or cut off" if hosts else "stopped"
            return Standstill(
                f"no answer from the agent of {name_ranks(silent)}: it is {why}",
                min(rank.asked_at or 0 for rank in silent) + _TIME_TO_ANSWER,
                hosts,
                of_all=not heard,
            )
        linked = [rank for rank in self._ranks if rank.link]
        if linked and silent_ranks(linked, _SHORTEST_INTERVAL) == linked:
            return None  # all may be suspended, which the next seconds will show
        if below := [rank for rank in self._ranks if rank.daemon_stopped_since is not None]:
            return Standstill(
                f"MPI's daemon ({below[0].daemon}) on {name_hosts(r.host for r in below)} is "
                "stopped by a signal",
                min(rank.daemon_stopped_since or 0 for rank in below),
            )
        if self._mpiexec_stopped_since is not None:
            return Standstill("mpiexec is stopped by a signal", self._mpiexec_stopped_since)
        return None


def silent_ranks(ranks: Sequence[RankState], seconds: float = _TIME_TO_ANSWER) -> list[RankState]:
    limit = deadline_clock.now() - seconds
    return [rank for rank in ranks if rank.link and (rank.asked_at or limit) < limit]


def stopped_starters() -> list[int]:
    """Returns dpl-run's stopped children and grandchildren, such as the guard and mpiexec."""
    children = process_tree.children(os.getpid())
    family = [*children, *(pid for child in children for pid in process_tree.children(child))]
    return [pid for pid in family if process_tree.look_at(pid)[1] == "stopped"]
