"""Warns of ranks that keep others waiting, once per stall, with the late ranks' stacks.

The engine reports waits in collectives and ends them itself. Two stalls are out of its sight, and
are timed here: ranks that wait inside MPI_Init, and a process that is stopped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dpl_launcher.ipc.wire import Message
from dpl_launcher.options.settings import Settings
from dpl_launcher.runtime import deadline_clock
from dpl_launcher.supervisor.rank_state import RankState, name_ranks
from dpl_launcher.supervisor.roll_call import Standstill
from dpl_launcher.supervisor.stacks import ANSWER_TIME, ask_for_stacks, describe_late, have_answered

_GATHERING_TIME = 0.25  # the reports of one stall come from several ranks
_TIME_FOR_MPI_INIT = 30.0
_ENGINES_LEAD = 1.0  # where the engine sees the stall too, its report says more


class Overdue(NamedTuple):
    report: str
    late: list[RankState]  # those whose stacks belong in the report
    lost_hosts: frozenset[str] = frozenset()


@dataclass
class _Stall:
    reported_at: float
    seconds: float
    late: set[int] = field(default_factory=set)
    waiting: dict[int, str] = field(default_factory=dict)  # rank: what it waits in
    asked_at: float | None = None
    announced: bool = False


class StallMonitor:
    def __init__(
        self, ranks: Sequence[RankState], settings: Settings, say: Callable[[str], None]
    ) -> None:
        self._ranks = ranks
        self._settings = settings
        self._say = say
        self._stall: _Stall | None = None
        self._warned_of: float | None = None
        self._has_warned_of_standstill = False
        self._suspended_until = float("-inf")

    def report(self, rank: int, message: Message) -> None:
        self._note({rank: message["waiting_in"]}, set(message["late"]), message["seconds"])

    def tick(self, standstill: Standstill | None = None) -> Overdue | None:
        """Prints a warning that is due. Returns why the job must end, if it must."""
        overdue = self._watch_the_launcher(standstill) or self._watch_what_the_engine_cannot()
        stall, now = self._stall, deadline_clock.now()
        if stall and not stall.announced and now > stall.reported_at + _GATHERING_TIME:
            numbers = stall.late - stall.waiting.keys() or stall.late
            late = [rank for rank in self._ranks if rank.number in numbers]
            if stall.asked_at is None:
                stall.asked_at = now
                ask_for_stacks(late, wake=False)
            elif have_answered(late) or now > stall.asked_at + ANSWER_TIME:
                stall.announced = True
                self._warn(stall, late)
        return overdue

    def _note(self, waiting: dict[int, str], late: set[int], seconds: float) -> None:
        stall, now = self._stall, deadline_clock.now()
        if stall and stall.announced:
            same_cause = late == stall.late or not late.isdisjoint(stall.late)
            overlaps = now - seconds < stall.reported_at and same_cause
            arrived_since = waiting.keys() <= stall.late and late < stall.late
            if overlaps or arrived_since:
                return
            stall = None
        stall = self._stall = stall or _Stall(now, seconds)
        if stall.asked_at is None:
            stall.late |= late
        stall.waiting |= waiting

    def _warn(self, stall: _Stall, late: list[RankState]) -> None:
        who = name_ranks(late) if late else "a transfer"
        limit = self._settings.stall_timeout
        lines = [f"warning: waiting for {who} for {stall.seconds:.0f} s"]
        lines[0] += f"; the job ends after {limit:g} s (--stall-timeout)" if limit else ""
        lines += self._describe_waiting(stall.waiting)
        self._say("\n".join([*lines, describe_late(late)]).rstrip())

    def _describe_waiting(self, waiting: dict[int, str]) -> list[str]:
        groups: dict[str, list[RankState]] = {}
        for number, what in waiting.items():
            groups.setdefault(what, []).append(self._ranks[number])
        return [f"  {name_ranks(g, hosts=False)}: waiting in {what}" for what, g in groups.items()]

    def _watch_the_launcher(self, standstill: Standstill | None) -> Overdue | None:
        if standstill is None:
            self._has_warned_of_standstill = False
            return None
        now, limit = deadline_clock.now(), self._settings.stall_timeout
        if (
            0 < self._settings.stall_warning < now - standstill.since
            and not self._has_warned_of_standstill
        ):
            self._has_warned_of_standstill = True
            outlook = f"; the job ends after {limit:g} s (--stall-timeout)" if limit else ""
            if standstill.of_all:
                outlook = ". If the job is suspended, it goes on when it is resumed"
            self._say(f"warning: {standstill.what}{outlook}")
        if standstill.of_all:  # if it is a cut link, the connections break in time
            self._suspended_until = now
        if 0 < limit < now - max(standstill.since, self._suspended_until):
            report = f"{standstill.what}. The job has waited {limit:g} s for it (--stall-timeout)"
            return Overdue(report, [], standstill.silent_hosts)
        return None

    def _watch_what_the_engine_cannot(self) -> Overdue | None:
        alive = [rank for rank in self._ranks if not rank.is_gone]
        joining = {r.number: r.joining_since for r in alive if r.joining_since is not None}
        stopped = {r.number: r.stopped_since for r in alive if r.stopped_since is not None}
        if not joining and not stopped:
            return None
        if all(rank.asked_at is not None for rank in alive):  # the whole job may be suspended
            return None
        waiting = dict.fromkeys(joining.keys() - stopped.keys(), "dpl.init()")
        absent = [r for r in self._ranks if joining and not r.joined and r.number not in joining]
        if returned := [rank for rank in absent if rank.has_returned]:
            headline = f"{name_ranks(returned)} returned without calling dpl.init()"
            return Overdue("\n".join([headline, *self._describe_waiting(waiting)]), [])

        late = [self._ranks[n] for n in stopped] or absent or [self._ranks[n] for n in joining]
        since, now = min((stopped or joining).values()), deadline_clock.now()
        waited = now - since - (_ENGINES_LEAD if stopped else 0)
        if not stopped and not absent:  # nobody is late; MPI itself is slow to start
            waited = now - max(joining.values()) - _TIME_FOR_MPI_INIT
        waited = min(waited, now - self._suspended_until)
        if 0 < self._settings.stall_warning < waited and self._warned_of != since:
            self._warned_of = since
            self._note(waiting, {rank.number for rank in late}, now - since)
        if not 0 < self._settings.stall_timeout < waited:
            return None
        headline = f"{name_ranks(late)} stalled the job for {now - since:.0f} s"
        if not stopped and not absent and len({rank.host for rank in self._ranks}) > 1:
            headline += ": MPI does not start. Check the firewall, and name a network with -iface"
        return Overdue("\n".join([headline, *self._describe_waiting(waiting)]), late)
