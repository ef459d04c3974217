"""Keeps a process from ending before its checkpoints are whole."""

import math
import os
from functools import cache

from dpl.comm.gpu.watchdog import end_process
from dpl.comm.job import at_exit, this_job
from dpl.errors import DplError
from dpl.train.checkpointer.run import Run
from dpl_launcher.runtime import env_vars, reporting

_runs: list[Run] = []


def watch(run: Run) -> None:
    _register()
    _runs[:] = [each for each in _runs if each.save and each is not run] + [run]


@cache
def _register() -> None:
    at_exit(_finish_saves)


def _finish_saves() -> None:
    if this_job().pid != os.getpid() or reporting.has_failed():
        return
    limit = env_vars.stall_limits()[1]
    for save in [run.save for run in _runs if run.save]:
        save.written.wait()
        if not save.ended.wait(None if limit == math.inf else limit):
            save.give_up()
        if save.error:  # Python would print it, and exit with status 0
            save.discard()
            end_process(DplError(str(save.error)))
