"""Ends waits that would never end: for a dead or departed rank, in a cycle, or past the deadline.

A rank that has waited for a while tells all others how far it has come in each group, and what it
waits for. From these notices any waiting rank can tell who is late, and whether the late ones are
in turn waiting for it. A steady job sends none.
"""

import copy
import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import Any, NamedTuple

from dpl.comm.engine.callers import can_call, is_foreign
from dpl.comm.engine.negotiation import Failure, describe, never_matching
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.job import JobInfo
from dpl.errors import DplError, PeerError, StallError, name_ranks
from dpl_launcher.runtime import deadline_clock, env_vars, reporting

_SECONDS_BETWEEN_PULSE_CHECKS = 0.1
_log = logging.getLogger(__name__)


class Wait(NamedTuple):
    """The operation that a rank waits for, and its round."""

    scheduler: Hashable
    round: int
    ranks: tuple[int, ...]
    channel: Hashable
    text: str
    advice: str
    blocks_rank: bool


class Transfer(NamedTuple):
    """Work that all ranks of a group have agreed to queue on their GPUs."""

    scheduler: GroupScheduler
    round: int
    header: Header
    site: str

    @classmethod
    def under_way_on(cls, scheduler: GroupScheduler) -> "Transfer":
        if (operation := scheduler.rounds.on_gpu) is None:
            return cls(
                scheduler, scheduler.rounds.entered, Header(None, "reset"), "a change of mode"
            )
        return cls(scheduler, scheduler.rounds.entered, operation.header, operation.site)

    @property
    def text(self) -> str:
        return f"{describe(self.header)} at {self.site}"


class Notice(NamedTuple):
    """What a rank tells all others during a long wait, or when it gives up."""

    session: int  # counts the calls of init()
    entered: dict[Hashable, int]  # rounds, by group
    given_up: dict[Hashable, int]  # rounds finished, in groups where there will be no more
    busy: frozenset[Hashable] = frozenset()  # groups whose progress thread may yet come
    wait: Wait | None = None
    left: bool = False
    fault: DplError | None = None  # for which it has given up all its GPU work
    blames: tuple[tuple[Hashable, DplError], ...] = ()  # groups given up because of other ranks
    records: tuple[
        tuple[Hashable, Any], ...
    ] = ()  # each group's call history, once the rank has left

    def holds_up(self, wait: Wait) -> bool:
        return self.entered.get(wait.scheduler, 0) < wait.round

    def has_abandoned(self, scheduler: Hashable, round: int) -> bool:
        return self.given_up.get(scheduler, 0 if self.left else round) < round


def find_cycle(me: int, notices: dict[int, Notice]) -> list[int] | None:
    """Finds a deadlock: ranks that each wait for the next, from `me` back to `me`.

    Only `me`'s notice need be fresh. The last rank cannot have moved, since `me` has not come to
    it; so neither can the one before it, and so on round the cycle.
    """
    paths, queue = {me: [me]}, [me]
    for waiter in queue:
        wait = notices[waiter].wait
        if wait is None or not wait.blocks_rank:
            continue
        for rank in wait.ranks:
            notice = notices.get(rank)
            if notice is None or not notice.holds_up(wait) or wait.scheduler in notice.busy:
                continue
            if rank == me:
                return paths[waiter]
            if rank not in paths:
                paths[rank] = [*paths[waiter], rank]
                queue.append(rank)
    return None


class FailureDetector:
    """Checks the waits of all groups of a process. Its lock guards the notices."""

    def __init__(
        self,
        job: JobInfo,
        session: int,
        schedulers: Callable[[], Iterable[GroupScheduler]],
        scheduler_for: Callable[[Hashable], GroupScheduler],
    ) -> None:
        self._job, self._session, self._schedulers, self._scheduler_for = (
            job,
            session,
            schedulers,
            scheduler_for,
        )
        self._warn_after, self._give_up_after = env_vars.stall_limits()
        # Every rank hears of it, so a large job waits longer before it does.
        self._tell_after = min(
            max(0.2, job.size / 100), self._warn_after / 2, self._give_up_after / 2
        )
        self._callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._round_seen: dict[Hashable, tuple[int, float]] = {}
        self._told: Notice | None = None
        self._left = self._gives_records = False
        self._fault: DplError | None = None
        reporting.note_peer_error(None)
        self._pulse_checked = 0.0
        self._lock = threading.RLock()
        for earlier in [each for each in job.notices if each < session]:
            del job.notices[earlier]
        self._notices: dict[int, Notice] = job.notices.setdefault(session, {})

    def forget(self, scheduler: Hashable) -> None:
        self._round_seen.pop(scheduler, None)

    def note_caller(self) -> threading.Thread:
        thread = threading.current_thread()
        if can_call(thread):
            self._callers.add(thread)
        return thread

    def sole_caller(self, caller: threading.Thread) -> bool:
        main = threading.main_thread()
        others = any(thread is not main and thread.is_alive() for thread in list(self._callers))
        return not others and (caller is main or is_foreign(caller))

    def check(self, scheduler: GroupScheduler) -> None:
        with self._lock:
            if (awaited := scheduler.awaited()) is None:
                self._check_peers(scheduler, scheduler.rounds.entered, "had an operation under way")
                return
            operation, blocks_rank = awaited
            text = f"{describe(operation.header)} at {operation.site}"
            self._check_peers(scheduler, scheduler.rounds.entered, f"waited in {text}")
            channel, advice = operation.header.channel, operation.advice
            wait = Wait(
                scheduler.key,
                scheduler.rounds.entered,
                scheduler.ranks,
                channel,
                text,
                advice,
                blocks_rank,
            )
            late = [scheduler.ranks[index] for index in scheduler.rounds.lacking.get(channel, ())]
            tell_after = min(self._tell_after, (operation.timeout or math.inf) / 2)
            if self._seconds_in_round(scheduler) > tell_after:
                self._look_for_cycle(wait)
                late = [rank for rank in scheduler.ranks if self._holds_up(rank, wait)] or late
            self._check_deadline(operation, text, late)

    def check_transfer(self, transfer: Transfer, seconds: float, hint: str) -> None:
        """Raises if work that has held up the GPU for so long must be given up."""
        if not self._job.finalized:  # a thread that has crashed in MPI may keep the lock
            with self._lock:
                self._check_peers(transfer.scheduler, transfer.round, f"waited in {transfer.text}")
        if seconds > self._give_up_after:
            raise self._stall(transfer.text + hint, [])

    def warn_of_transfer(self, transfer: Transfer, seconds: float, hint: str) -> bool:
        """Warns of a transfer that has taken too long, and returns whether it did."""
        if due := seconds > self._warn_after:
            self._warn(transfer.text + hint, [], seconds)
        return due

    def has_stopped(self, rank: int) -> bool:
        """Reads the mail, and says whether that rank has ended or is waiting for this one."""
        with self._lock:
            self._read_mail()
            notice = self._notices.get(rank, Notice(self._session, {}, {}))
            if notice.left or rank in self._job.exited or rank in self._job.dead_ranks():
                return True
            if (wait := notice.wait) is None or self._job.rank not in wait.ranks:
                return False
            entered = {each.key: each.rounds.entered for each in self._schedulers()}
            return wait.blocks_rank and entered.get(wait.scheduler, 0) < wait.round

    def _read_mail(self) -> None:
        for rank, news in self._job.take_messages():
            if news.session >= self._session:
                self._job.notices.setdefault(news.session, {})[rank] = news

    def _check_peers(self, scheduler: GroupScheduler, round: int, doing: str) -> None:
        self._read_mail()
        dead: list[int] = []
        if time.monotonic() - self._pulse_checked > _SECONDS_BETWEEN_PULSE_CHECKS:
            dead, self._pulse_checked = self._job.dead_ranks(), time.monotonic()
        fates: dict[str, list[int]] = {}
        followers: dict[str, list[int]] = {}  # these have themselves given up on some rank
        for rank in scheduler.ranks:
            notice = self._notices.get(rank)
            left = notice is not None and notice.left
            if notice is not None and notice.fault is not None:
                raise copy.copy(notice.fault)
            if notice is not None and notice.has_abandoned(scheduler.key, round):
                fate = "ended or called dpl.shutdown()" if left else "was interrupted"
            elif not left and rank in self._job.exited:
                fate = "ended"
            elif not left and rank in dead:
                fate = "died"
            else:
                continue
            (followers if notice and notice.blames else fates).setdefault(fate, []).append(rank)
        if not fates:
            self._pass_on_blame(scheduler, chain.from_iterable(followers.values()))
        if gone := fates or followers:
            fate, ranks = next(iter(gone.items()))
            message = f"{self._name(ranks)} {fate} while others {doing}"
            raise PeerError(f"{message}\n{self._why_gone(scheduler, ranks)}".rstrip(), ranks)

    def _why_gone(self, scheduler: GroupScheduler, ranks: list[int]) -> str:
        """Compares this rank's call history with those that the others gave as they left."""
        records = {
            rank: theirs
            for rank in ranks
            if (notice := self._notices.get(rank))
            and (theirs := dict(notice.records).get(scheduler.key))
        }
        history = scheduler.rounds.history
        if not (records and history and (awaited := scheduler.awaited())):
            return ""
        return history.explain({self._job.rank: history.record(awaited[0]), **records})

    def _pass_on_blame(self, scheduler: GroupScheduler, followers: Iterable[int]) -> None:
        """Raises the error for which other ranks have given up, if it applies here too.

        Their notices can come before the culprit's own, and a late rank sends none.
        """
        for rank in followers:
            for key, error in self._notices[rank].blames:
                lost_here_too = isinstance(error, PeerError) and set(error.ranks) <= set(
                    scheduler.ranks
                )
                names_others = error.ranks and self._job.rank not in error.ranks
                if names_others and (key == scheduler.key or lost_here_too):
                    raise copy.copy(error)

    def _seconds_in_round(self, scheduler: GroupScheduler) -> float:
        round, since = self._round_seen.get(scheduler.key, (0, 0.0))
        if round != scheduler.rounds.entered:
            since = time.monotonic()
            self._round_seen[scheduler.key] = scheduler.rounds.entered, since
        return time.monotonic() - since

    def _holds_up(self, rank: int, wait: Wait) -> bool:
        notice = self._notices.get(rank)
        return rank != self._job.rank and (notice is None or notice.holds_up(wait))

    def _look_for_cycle(self, wait: Wait) -> None:
        notices = {**self._notices, self._job.rank: self._tell(wait)}
        if (cycle := find_cycle(self._job.rank, notices)) is None:
            return
        waits = {rank: each for rank in sorted(cycle) if (each := notices[rank].wait)}
        advice = dict.fromkeys(each.advice for each in waits.values() if each.advice)
        message = "\n".join([never_matching({r: w.text for r, w in waits.items()}), *advice])
        links = tuple((waits[rank], cycle[(i + 1) % len(cycle)]) for i, rank in enumerate(cycle))
        self.break_cycle(Failure(None, message, (), links))

    def break_cycle(self, failure: Failure) -> None:
        """Breaks a deadlock: fails the operation that waits for this rank.

        Each rank of the cycle does so in turn.
        """
        assert isinstance(failure.cause, tuple)
        for wait, awaited_rank in failure.cause:
            if awaited_rank == self._job.rank:
                scheduler = self._scheduler_for(wait.scheduler)
                if scheduler.rounds.entered < wait.round:
                    scheduler.refuse(failure._replace(channel=wait.channel))

    def _check_deadline(self, operation: Operation, text: str, late: list[int]) -> None:
        assert operation.awaited_since is not None
        waited = deadline_clock.now() - operation.awaited_since
        if operation.timeout is not None and waited > operation.timeout:
            cause = f", as {self._name(late)} did not come" if late else ""
            raise StallError(
                f"{text} did not end within its timeout of {operation.timeout:g} s{cause}", late
            )
        if operation.patient:
            return
        if waited > self._give_up_after:
            raise self._stall(text, late)
        if waited > self._warn_after and late and not operation.warned:
            operation.warned = True
            self._warn(text, late, waited)

    def _warn(self, text: str, late: list[int], waited: float) -> None:
        if reporting.supervised():
            reporting.stalled(late, text, waited)
        else:
            what = self._name(late) if late else "a transfer"
            own = self._job.rank
            _log.warning("dpl: rank %d has waited %.0f s for %s in %s", own, waited, what, text)

    def _stall(self, text: str, late: list[int]) -> StallError:
        cause = f"{self._name(late)} did not come" if late else "the transfer did not end"
        return StallError(
            f"{cause} within {self._give_up_after:g} s, while others waited in {text}. If that "
            "much time is needed, raise --stall-timeout (DPL_STALL_TIMEOUT; 0 means never).",
            late,
        )

    def report_fault(self, fault: DplError) -> None:
        """Breaks every group, since whatever the GPU does next may build on an aborted transfer."""
        self._fault = fault
        for scheduler in self._schedulers():
            scheduler.fail(fault)
        self._tell(None)

    def report_broken(self, scheduler: GroupScheduler) -> None:
        # A rank that gave up on another one must not be blamed in its place.
        if isinstance(scheduler.broken, PeerError):
            reporting.note_peer_error(scheduler.broken)
        if not isinstance(scheduler.broken, PeerError | StallError):
            self._tell(None)

    def report_leaving(self) -> None:
        self._left = True
        # What a rank did last says nothing of why it leaves, if an error is ending it.
        self._gives_records = not (reporting.has_failed() or sys.exception())
        self._tell(None)

    def _tell(self, wait: Wait | None) -> Notice:
        if self._job.finalized:
            return self._notice(wait)
        with self._lock:  # or an older notice could overtake a newer one
            notice = self._notice(wait)
            if notice != self._told and self._job.size > 1:
                self._job.tell_all(notice)
                self._told = notice
        return notice

    def _notice(self, wait: Wait | None) -> Notice:
        schedulers = list(self._schedulers())
        return Notice(
            self._session,
            entered={scheduler.key: scheduler.rounds.entered for scheduler in schedulers},
            given_up={
                scheduler.key: scheduler.rounds.finished
                for scheduler in schedulers
                if scheduler.broken
            },
            busy=frozenset(scheduler.key for scheduler in schedulers if scheduler.busy),
            wait=wait,
            left=self._left,
            fault=self._fault,
            blames=tuple(
                (scheduler.key, scheduler.broken)
                for scheduler in schedulers
                if isinstance(scheduler.broken, PeerError | StallError)
            ),
            records=tuple(
                (scheduler.key, history.record(None))
                for scheduler in schedulers
                if self._gives_records and (history := scheduler.rounds.history)
            ),
        )

    @property
    def own_name(self) -> str:
        return self._name([self._job.rank])

    def _name(self, ranks: list[int]) -> str:
        hosts = dict.fromkeys(self._job.host_names[rank] for rank in ranks)
        return f"{name_ranks(ranks)} (on {', '.join(hosts)})"
