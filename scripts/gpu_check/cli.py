"""Tests this checkout on a real GPU, prints a table, and writes a report that you can send us.

It installs into a temporary venv on top of $PYTHON (default: python3), whose own packages stay as
they are. One GPU is enough. docs/gpu-check.md describes the parts.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dpl_launcher.runtime.hardware import visible_gpus
from gpu_check import ROOT, machine, packages
from gpu_check.parts import PARTS
from gpu_check.report import Report, Verdict
from gpu_check.schedule import run_parts

_NOT_RUN = 2
_MINUTES, _MINUTES_ON_MOCKS = 9, 45
_NUMBERS = sorted({part.number for part in PARTS})


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--wheels", type=Path, metavar="FOLDER", help="install from there, with no network")
    add("--report", type=Path, default="gpu-check-report.txt", metavar="FILE", help="%(default)s")
    add("--parts", type=int, nargs="+", choices=_NUMBERS, default=_NUMBERS, metavar="N")
    add("--minutes", type=float, help=f"in all: {_MINUTES}, or {_MINUTES_ON_MOCKS} on the mocks")
    add("--rehearse", action="store_true", help="use no GPU, but those of scripts/mock-gpus")
    add = parser.add_argument_group("on a machine with a network, for one without").add_argument
    add("--make-wheels", type=Path, metavar="FOLDER", help="fill that folder, and check nothing")
    add("--python-version", metavar="3.N", help="of the other machine, if it differs")
    add("--with", dest="more", action="append", default=[], metavar="PACKAGE", help="add it too")
    options = parser.parse_args()
    if options.wheels and not any(options.wheels.glob("dpl-*.whl")):
        parser.error(f"{options.wheels} holds no wheel of dpl; fill it with --make-wheels")
    if (options.python_version or options.more) and not options.make_wheels:
        parser.error("--python-version and --with belong to --make-wheels")
    if options.minutes is None:
        options.minutes = _MINUTES_ON_MOCKS if machine.on_mocks() else _MINUTES
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    return options


def main() -> int:
    options = _parse()
    try:
        if options.make_wheels:
            return _make_wheels(options)
        if options.rehearse and not machine.on_mocks():
            _start_again_on_mocks()
        return _check(options)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return _NOT_RUN


def _start_again_on_mocks() -> None:
    """With their Python, which has torch's CUDA build, and by default with one shared GPU."""
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    mocks, itself = str(ROOT / "scripts/mock-gpus"), str(ROOT / "scripts/gpu-check")
    os.execv(mocks, [mocks, "env", "PYTHON=python", itself, *sys.argv[1:]])


def _make_wheels(options: argparse.Namespace) -> int:
    packages.make_wheels(options.make_wheels, options.python_version, options.more)
    size = sum(wheel.stat().st_size for wheel in options.make_wheels.glob("*.whl"))
    print(f"{options.make_wheels} holds {size / 2**20:.0f} MiB of wheels.")
    return 0


def _check(options: argparse.Namespace) -> int:
    start = time.monotonic()
    if not visible_gpus(os.environ):
        print("gpu-check: no GPU is visible here, so nothing was checked.", file=sys.stderr)
        return _NOT_RUN
    # Also in a background job, whose children would otherwise ignore Ctrl-C at their deadline.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    report = Report(options.report)
    if machine.on_mocks():
        report.note("REHEARSAL on mocks of CUDA and NCCL. NO GPU WAS USED, and no time is judged.")
    parts = [part for part in PARTS if part.number in options.parts]
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
            print("Installing into a temporary venv ...", flush=True)
            ready = machine.prepare(Path(scratch), options.wheels, report)
            # Downloads may take any time, so only an installation from a folder counts.
            spent = time.monotonic() - start if options.wheels else 0
            run_parts(parts, ready, options.minutes * 60 - spent, report)
        status = int(any(row.verdict is Verdict.FAILED for row in report.rows))
    except (machine.NotReady, KeyboardInterrupt) as error:
        report.note(str(error) or "Interrupted.")
        status = _NOT_RUN
    print(f"\n{report.summary()}\nThe report, with versions and logs: {report.path}")
    return status
