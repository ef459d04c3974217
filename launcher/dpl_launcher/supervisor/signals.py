"""Stops the job for reasons from outside: signals to dpl-run, and --timeout."""

import math
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence

from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.options.settings import Settings
from dpl_launcher.runtime import deadline_clock, reporting
from dpl_launcher.supervisor.diagnosis import Verdict
from dpl_launcher.supervisor.rank_state import RankState, name_ranks
from dpl_launcher.supervisor.stacks import users_line
from dpl_launcher.supervisor.streams.output import Output

TIMEOUT_STATUS = 124  # as timeout(1)
_DEFAULT_GRACE = 30.0
_CTRL_C_GRACE = 3.0
# A script that has never asked whether to stop probably never will, unless the user says so.
_DEFAULT_HOLD = 1.0
_CAUGHT = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


def catch(
    loop: EventLoop, on_signal: Callable[[int], None], ranks: Callable[[], Sequence[RankState]]
) -> None:
    """Calls back for the signals that are meant for the job. Ctrl-Z suspends `ranks` too."""

    def suspend(_: int) -> None:
        _tell(ranks(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        _tell(ranks(), signal.SIGCONT)

    for number in _CAUGHT:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            loop.on_signal(number, on_signal)
    loop.on_signal(signal.SIGTSTP, suspend)


def grace_period(settings: Settings, received: signal.Signals) -> float:
    grace = _DEFAULT_GRACE if settings.grace_period is None else settings.grace_period
    return min(grace, _CTRL_C_GRACE) if is_ctrl_c(received) else grace


def is_ctrl_c(received: signal.Signals | None) -> bool:
    return received == signal.SIGINT and received not in reporting.schedulers_signals()


def describe(received: signal.Signals) -> str:
    return "interrupted" if is_ctrl_c(received) else f"stopped by {received.name}"


class Interrupts:
    def __init__(self, loop: EventLoop, settings: Settings, output: Output) -> None:
        self.ranks: Sequence[RankState] = ()  # of the attempt that is running
        self.received: signal.Signals | None = None  # the first one
        self._settings = settings
        self._output = output
        self._grace_ends = 0.0
        self._time_is_up = deadline_clock.now() + (settings.timeout or float("inf"))
        self._counts: Counter[tuple[int, signal.Signals]] = Counter()
        catch(loop, self.receive, lambda: self.ranks)

    def receive(self, number: int, node: int = 0) -> None:
        """Acts on a signal to the dpl-run of a node. One that is sent to all nodes counts once."""
        received = signal.Signals(number)
        most = max((n for (_, each), n in self._counts.items() if each == received), default=0)
        self._counts[node, received] += 1
        if self._counts[node, received] <= most:
            return
        if received == signal.SIGUSR2 and received not in reporting.schedulers_signals():
            _tell(self.ranks, received)
        else:
            self._stop(received)

    def verdict(self) -> Verdict | None:
        """Returns a verdict once the job has to end now, whatever the ranks are doing."""
        now = time.monotonic()
        if self._output.broken:
            return Verdict(128 + signal.SIGPIPE, may_restart=False)
        if deadline_clock.now() > self._time_is_up:
            report = f"the job ran past its --timeout of {self._settings.timeout:g} s"
            return Verdict(TIMEOUT_STATUS, report, may_restart=False)
        if self.received and (now > self._grace_ends or not self.ranks):
            late = self.ranks and not is_ctrl_c(self.received)
            return self.stopped("; ranks still ran after the grace period" if late else "")
        return None

    @property
    def grace_left(self) -> float:
        return self._grace_ends - time.monotonic() if self.received else math.inf

    def is_running_out(self) -> bool:
        """Tells whether only the last third of the grace period is left."""
        if self.received is None or is_ctrl_c(self.received):
            return False
        return self.grace_left < grace_period(self._settings, self.received) / 3

    def in_a_hurry(self) -> bool:
        return self.received is not None or deadline_clock.now() > self._time_is_up

    def stopped(self, remark: str = "") -> Verdict:
        assert self.received
        places: dict[str, list[RankState]] = {}
        for rank in self.ranks:
            if rank.raised and (where := users_line(rank.raised["frames"])):
                places.setdefault(where, []).append(rank)
        lines = [f"  {name_ranks(group)}{where}" for where, group in places.items()]
        report = "\n".join([describe(self.received) + remark, *lines[:4]])
        return Verdict(128 + self.received, report, may_restart=False)

    def after_clean_end(self) -> Verdict:
        """A job that was told to stop must not look finished, or no scheduler runs it again."""
        if self.received is None or is_ctrl_c(self.received):
            return Verdict(0)
        return self.stopped("; all ranks have ended in time")

    def explains(self, rank: RankState) -> bool:
        """Tells whether a rank ended merely because we passed the signal on."""
        if self.received == signal.SIGINT:  # it can strike anywhere, and comes out in many forms
            return True
        status = rank.raised["status"] if rank.raised else rank.exited and rank.exited["code"]
        passed_on = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
        return self.received is not None and any(status in (-n, 128 + n) for n in passed_on)

    def _stop(self, received: signal.Signals) -> None:
        now, asked = time.monotonic(), self._settings.grace_period
        grace = grace_period(self._settings, received)
        if self.received is None:
            self.received, self._grace_ends = received, now + grace
            if not is_ctrl_c(received) and self.ranks:
                self._output.say(f"got {received.name}; the ranks have {grace:g} s to stop")
        elif is_ctrl_c(received):
            self._grace_ends = now
        if is_ctrl_c(received) or received in (signal.SIGUSR1, signal.SIGUSR2):
            _tell(self.ranks, received)
        else:
            for rank in self.ranks:
                rank.send("terminate", hold=_DEFAULT_HOLD if asked is None else asked)


def _tell(ranks: Sequence[RankState], number: signal.Signals) -> None:
    # A terminal signals loader workers too. A batch scheduler's signal would only kill them.
    whole_group = number in (signal.SIGINT, signal.SIGSTOP, signal.SIGCONT)
    for rank in ranks:
        rank.send("signal", name=number.name, whole_group=whole_group)
