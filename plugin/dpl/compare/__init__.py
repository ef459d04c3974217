"""The ranks' part of `dpl-run --compare`: records a script's first steps.

The launcher's package of the same name starts the runs, and judges what they have recorded.
"""

import json
import threading

from dpl import comparing
from dpl.compare.recorder import StepRecorder
from dpl_launcher.runtime import reporting
from dpl_launcher.runtime.compare.log import RunOrders


def start(orders: str) -> None:
    comparing.recorder = StepRecorder(RunOrders(*json.loads(orders)), _end_the_run)


def _end_the_run() -> None:
    """Has dpl-run kill the ranks. An exception would run the script's `finally`, which may save."""
    reporting.flush_output()
    if not reporting.supervised():
        raise SystemExit
    reporting.send("compared")
    threading.Event().wait()
