"""Keeps a process from ending before its checkpoints are whole, and starts the rescues."""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
import weakref
from collections.abc import Collection
from types import FrameType

from dpl.comm import world
from dpl.comm.gpu.exits import end_process
from dpl.comm.job import at_exit
from dpl.errors import DplError
from dpl.train.checkpointer.failure.last_step import LastStep
from dpl.train.checkpointer.failure.rescue import Rescue
from dpl.train.checkpointer.run import Run
from dpl_launcher.runtime import env_vars, reporting, save_orders

_SECONDS_FOR_AN_ORDER = 30.0  # dpl-run gives it, or ends the rank, long before
_log = logging.getLogger(__name__)


class Ending:
    """One for each process that has saved, or may have to."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._seconds = env_vars.save_timeout()
        self._all: weakref.WeakKeyDictionary[Run, LastStep] = weakref.WeakKeyDictionary()
        # An exception may free the script's own references before the rescue has begun.
        self._latest: Run | None = None
        self._writing: set[Run] = set()
        self._is_exiting = self._is_terminated = False
        self._rescuing = threading.Lock()
        self._begun, self._over = threading.Event(), threading.Event()
        at_exit(self._at_exit)
        if reporting.supervised():
            save_orders.listen(self._rescue)
        elif signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and _is_main_thread():
            signal.signal(signal.SIGTERM, self._at_sigterm)

    def watch(self, run: Run, last_step: LastStep) -> None:
        self._all[run] = last_step
        self._latest = run if last_step.calls else self._latest
        self._writing = {each for each in (*self._writing, run) if each.save}

    def _rescue(self, missing: Collection[int], seconds: float) -> None:
        with self._rescuing:
            if self._begun.is_set():
                return
            self._begun.set()
            lines: list[str] = []
            ranks = None
            watched = sorted(self._all.items(), key=lambda each: each[0].token)  # one order for all
            for run, last_step in watched if seconds else ():
                expected = set(range(run.size)).difference(missing)
                rescued = Rescue(run, last_step, lambda: self._is_exiting).attend(expected, seconds)
                lines, ranks = lines + rescued.lines, rescued.ranks
            if reporting.supervised():
                reporting.send("saved", lines=lines, ranks=ranks)
            else:
                for line in lines:
                    _log.warning("dpl: %s", line)
            self._over.set()

    def _rescue_unsupervised(self) -> None:
        """Keeps the time limit in place of dpl-run, as a write to a disk may never return."""
        order = (), self._seconds
        threading.Thread(target=self._rescue, args=order, name="dpl-rescue", daemon=True).start()
        if not self._over.wait(self._seconds + save_orders.SECONDS_TO_TELL):
            _log.warning("dpl: %s", save_orders.too_late(self._seconds))
            self._over.set()

    def _at_exit(self) -> None:
        if self.pid != os.getpid():
            return
        self._is_exiting = True
        if reporting.supervised() and reporting.has_failed():
            self._begun.wait(_SECONDS_FOR_AN_ORDER)
        elif reporting.has_failed() or (hasattr(sys, "last_value") and not reporting.supervised()):
            with contextlib.suppress(DplError):
                world.shutdown()  # so that the ranks that wait for this one fail, and come too
            self._rescue_unsupervised()
        else:
            self._finish_saves()
        if self._begun.is_set():
            # Longer than the limit, since whoever keeps it must find this rank still at work.
            self._over.wait(self._seconds + _SECONDS_FOR_AN_ORDER)
        if signal.getsignal(signal.SIGTERM) == self._at_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._is_terminated:
            os.kill(self.pid, signal.SIGTERM)

    def _finish_saves(self) -> None:
        limit = env_vars.stall_limits()[1]
        for save in [run.save for run in self._writing if run.save]:
            save.written.wait()
            if not save.ended.wait(None if limit == math.inf else limit):
                save.give_up()
            if save.error and not self._begun.is_set():
                save.discard()
                end_process(DplError(str(save.error)))  # Python would exit with status 0

    def _at_sigterm(self, number: int, frame: FrameType | None) -> None:
        """That is how torchrun ends the survivors. The script goes on to the end of its step."""
        if signal.getsignal(number) != self._at_sigterm:  # a later handler decides
            return
        signal.signal(number, signal.SIG_DFL)

        def rescue_and_end() -> None:
            self._rescue_unsupervised()
            os.kill(os.getpid(), number)

        if self.pid != os.getpid():
            os.kill(os.getpid(), number)
        elif self._is_exiting:
            self._is_terminated = True
        else:
            threading.Thread(target=rescue_and_end, name="dpl-rescue", daemon=True).start()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


_ending: Ending | None = None


def of_process() -> Ending:
    global _ending
    if _ending is None or _ending.pid != os.getpid():
        _ending = Ending()
    return _ending
