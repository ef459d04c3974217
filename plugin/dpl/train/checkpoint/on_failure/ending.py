"""Keeps a process from ending before its checkpoints are whole, and starts the rescues."""

import contextlib
import gc
import logging
import math
import os
import sys
import threading
import weakref
from collections.abc import Collection

from dpl.comm import world
from dpl.comm.gpu.exits import end_process
from dpl.comm.job import at_exit, this_job
from dpl.errors import DplError
from dpl.train.checkpoint.folder_store.run import Run
from dpl.train.checkpoint.on_failure.last_step import LastStep
from dpl.train.checkpoint.on_failure.rescue import Rescue
from dpl.train.checkpoint.on_failure.stop_requests import StopRequests
from dpl_launcher.runtime import env_vars, reporting, save_orders

_SECONDS_FOR_AN_ORDER = 30.0  # dpl-run gives it, or ends the rank, long before
_log = logging.getLogger(__name__)


class Ending:
    """One for each process that has saved, or may have to."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._seconds = env_vars.save_timeout()
        self._runs: weakref.WeakKeyDictionary[LastStep, Run] = weakref.WeakKeyDictionary()
        # An exception may free the script's own references before the rescue has begun.
        self._unsaved: list[LastStep] = []
        self._writing: set[Run] = set()  # which outlast their Checkpointers
        self._is_exiting = self._has_noted = False
        self._rescuing = threading.Lock()
        self._begun, self._over = threading.Event(), threading.Event()
        self._stops = StopRequests(
            has_notes=lambda: any(each.calls for each in list(self._runs)),
            is_in_update=lambda: any(each.is_in_last_update for each in list(self._runs)),
        )
        at_exit(self._at_exit)
        if reporting.supervised():
            save_orders.listen(self._rescue)
            if peers := this_job().peers:
                peers.outlast_lost_ranks(self._seconds)
        else:
            self._stops.listen()

    def watch(self, run: Run, last_step: LastStep) -> None:
        self._runs[last_step] = run
        if last_step.calls:
            self._keep_unsaved(last_step)
        if last_step.calls and not self._has_noted:
            self._has_noted = True
            self._stops.listen()
            reporting.send("noted")
        self._writing = {
            each
            for each in (*self._writing, run)
            if each.save and (each.save.error or not each.save.ended.is_set())
        }

    def _keep_unsaved(self, latest: LastStep) -> None:
        """Keeps the unsaved notes of all Checkpointers that the script can still reach."""
        self._unsaved = [latest]  # which frees those that the script has dropped
        if latest.calls == 1 and not latest.is_saved and len(self._runs) > 1:
            # A new training begins. An earlier one may be alive only through a reference cycle,
            # and keeping its note would keep its model for good.
            gc.collect()
        self._unsaved = [each for each in list(self._runs) if each.calls and not each.is_saved]

    def stop_if_asked(self) -> None:
        self._stops.at_note()

    def _rescue(self, missing: Collection[int], seconds: float, is_stop: bool = False) -> None:
        with self._rescuing:
            if self._begun.is_set():
                return
            self._begun.set()
            lines: list[str] = []
            ranks = None
            steps = {run: LastStep({}) for run in self._writing}
            steps |= {run: last_step for last_step, run in list(self._runs.items())}
            for run in sorted(steps, key=lambda run: run.token) if seconds else ():  # one order
                rescue = Rescue(run, steps[run], lambda: self._is_exiting)
                rescued = rescue.attend(set(range(run.size)).difference(missing), seconds, is_stop)
                lines, ranks = lines + rescued.lines, rescued.ranks
            self._tell(lines, ranks)

    def _tell(self, lines: list[str], ranks: list[int] | None = None) -> None:
        if reporting.supervised():
            reporting.send("saved", lines=lines, ranks=ranks)
        else:
            for line in lines:
                _log.warning("dpl: %s", line)
        self._over.set()

    def _rescue_without_order(self, is_stop: bool) -> None:
        """Keeps the time limit in place of dpl-run, as a write to a disk may never return."""
        with contextlib.suppress(DplError):
            world.shutdown()  # so that the ranks that wait for this one fail, and come too
        seconds = min(self._seconds, self._stops.seconds_left)
        order = (), seconds, is_stop
        threading.Thread(target=self._rescue, args=order, name="dpl-rescue", daemon=True).start()
        if not self._over.wait(seconds + save_orders.SECONDS_TO_TELL):
            self._tell([save_orders.too_late(seconds)])

    def _at_exit(self) -> None:
        if self.pid != os.getpid():
            return
        self._is_exiting = True
        has_raised = hasattr(sys, "last_value") and not reporting.supervised()
        if reporting.supervised() and reporting.has_failed():
            self._begun.wait(_SECONDS_FOR_AN_ORDER)
        elif self._stops.has_ended_script or reporting.has_failed() or has_raised:
            self._rescue_without_order(is_stop=not has_raised and reporting.had_stop_signal())
        else:
            self._finish_saves()
            # The script has stopped by itself, and perhaps without saving.
            if self._has_noted and reporting.had_stop_signal():
                self._rescue_without_order(is_stop=True)
        if self._begun.is_set():
            # Longer than the limit, since whoever keeps it must find this rank still at work.
            self._over.wait(self._seconds + _SECONDS_FOR_AN_ORDER)
        if not (reporting.supervised() or reporting.script_asks()):
            reporting.release_stop_signals()

    def _finish_saves(self) -> None:
        limit = env_vars.stall_limits()[1]
        for save in [run.save for run in self._writing if run.save]:
            save.written.wait()
            if not save.ended.wait(None if limit == math.inf else limit):
                save.give_up()
            if save.error and not self._begun.is_set():
                save.discard()
                end_process(DplError(str(save.error)))  # Python would exit with status 0


_ending: Ending | None = None


def of_process() -> Ending:
    global _ending
    if _ending is None or _ending.pid != os.getpid():
        _ending = Ending()
    return _ending
