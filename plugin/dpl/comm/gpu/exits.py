"""Ends the process on a fault that cannot be raised in the script. The launcher ends the others."""

import logging
import math
import os
from typing import NoReturn

from dpl.comm import _native
from dpl.errors import DplError
from dpl_launcher.runtime import reporting

_STDERR = 2
_log = logging.getLogger(__name__)


def end_process(fault: DplError) -> NoReturn:
    if reporting.supervised():
        reporting.report_exception(fault, 1)
    else:
        _log.error("%s", _describe(fault))
    reporting.flush_output()
    os._exit(1)


def prepare_report(fault: DplError) -> tuple[int, bytes]:
    """Returns a descriptor, and the bytes that report the fault once written there."""
    return reporting.prepared_report(fault, 1) or (_STDERR, f"{_describe(fault)}\n".encode())


def set_alarm(seconds: float, report: tuple[int, bytes]) -> None:
    """Ends the process after that time, even if no Python thread can run by then.

    The process has one alarm, so this replaces any earlier one.
    """
    _native.set_alarm(seconds, *report)


def clear_alarm() -> None:
    _native.set_alarm(math.inf, _STDERR, b"")


def _describe(fault: DplError) -> str:
    return f"dpl.{type(fault).__name__}: {fault}"
