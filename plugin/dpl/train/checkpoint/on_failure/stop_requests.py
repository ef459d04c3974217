"""Ends the script between two steps when a signal asks the job to stop.

A rank that leaves right after its note has done its part in that step. So all others can finish the
same step, and none can finish the next, whichever ranks got the signal and whenever. From there on
a stop is rescued as a failure is.
"""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from dpl_launcher.runtime import reporting, save_orders

SECONDS_FOR_A_NOTE = 5.0  # after that, the step before is saved
_SECONDS_FOR_AN_UPDATE = 10.0
_GRACE_OF_TORCHRUN = 30.0
_log = logging.getLogger(__name__)


class StopRequests:
    def __init__(self, has_notes: Callable[[], bool], is_in_update: Callable[[], bool]) -> None:
        self.has_ended_script = False
        self._has_notes, self._is_in_update = has_notes, is_in_update
        self._number, self._since = 0, math.inf  # of the first signal
        self._patience = SECONDS_FOR_A_NOTE

    @property
    def seconds_left(self) -> float:
        """Until the launcher kills this rank. dpl-run keeps that time itself."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or reporting.supervised():
            return math.inf
        waited = max(0.0, time.monotonic() - self._since)
        return max(1.0, round(_GRACE_OF_TORCHRUN - 2 * save_orders.SECONDS_TO_TELL - waited))

    def listen(self) -> None:
        reporting.catch_stop_signals(self._on_signal)

    def at_note(self) -> None:
        self._shield_from_dead_workers()
        if self._number and not reporting.script_asks() and not self._is_in_update():
            self._end_script()

    def _on_signal(self, number: int) -> None:
        """Runs in the main thread, unless the script has a handler of its own."""
        is_first = not self._number
        if is_first:
            self._number, self._since = number, time.monotonic()
        if reporting.script_asks():  # so it stops by itself, if it asks again in time
            self._patience = self.seconds_left * 2 / 3 if is_first else self._patience
            if not self._has_notes() or reporting.script_is_told() or self._patience == math.inf:
                return
        if self.has_ended_script or not threading.main_thread().is_alive():
            return
        overdue = time.monotonic() - self._since - self._patience
        if not self._has_notes() or overdue > self._is_in_update() * _SECONDS_FOR_AN_UPDATE:
            self._end_script()
        if is_first:
            threading.Thread(target=self._remind, name="dpl-stop", daemon=True).start()

    def _remind(self) -> None:
        """The script may be in a long evaluation, or wait for a loader worker that is dead."""
        main = threading.main_thread()
        time.sleep(self._patience)
        while main.is_alive() and not (self.has_ended_script or reporting.script_is_told()):
            signal.pthread_kill(main.ident or 0, self._number)
            time.sleep(0.05)

    def _end_script(self) -> None:
        self.has_ended_script = True
        sys.exit(128 + self._number)

    def _shield_from_dead_workers(self) -> None:
        """Keeps torch's handler from raising wherever the script is, as in the middle of an update.

        A scheduler signals the loader's workers too. The loader raises by itself once it needs one.
        """
        handler: Any = signal.getsignal(signal.SIGCHLD)
        if not getattr(handler, "__module__", "").startswith("torch."):
            return

        def on_child(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except RuntimeError as error:
                if not self._number:
                    _log.error("dpl: %s", error)

        with contextlib.suppress(ValueError):  # only the main thread can set a handler
            signal.signal(signal.SIGCHLD, on_child)
