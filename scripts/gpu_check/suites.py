"""Runs a selection of the tests on GPUs, and reads the outcome from pytest's log."""

import re
from collections import Counter
from pathlib import Path

from gpu_check import ROOT, commands
from gpu_check.machine import Machine
from gpu_check.report import Verdict

_TESTS = ROOT / "tests"
# In case the time runs out: within a job, these come first and last. The last are the longest.
_FIRST = ("hardware/test_rounding.py", "hardware/test_abort.py", "gpu")
_LAST = ("hardware/test_inductor.py", "comm/gpu/test_training.py")


def files_with_gpu_tests() -> list[Path]:
    """To collect the others, pytest would need packages that a machine may lack."""

    def place(file: Path) -> int:
        order = [*enumerate(_FIRST, -len(_FIRST)), *enumerate(_LAST, 1)]
        return next((number for number, each in order if file.is_relative_to(_TESTS / each)), 0)

    files = sorted(sorted(_TESTS.rglob("test_*.py")), key=place)
    uses_gpus = re.compile(r'ON_GPUS|mark\.real_gpus|\d-gpu[-"]')
    return [file for file in files if uses_gpus.search(file.read_text())]


def run(
    marks: str, variables: dict[str, str], machine: Machine, seconds: float
) -> commands.Finished:
    options = ["-m", marks, "-v", "--tb=short", "--color=no", "--durations=10"]
    options += ["--disable-warnings", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", f"--basetemp={machine.scratch / 'pytest'}"]
    command = [machine.bin / "python", "-P", "-m", "pytest", *options, *files_with_gpu_tests()]
    own = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    return commands.run(command, seconds, machine.variables | variables | own)


def judge(_: Machine, log: str) -> tuple[Verdict, str]:
    """From the line of each test, which is there even if pytest has been killed."""
    outcomes = Counter(re.findall(r"^\S+::.* (PASSED|FAILED|ERROR|SKIPPED)\b", log, re.MULTILINE))
    counts = [f"{count} {outcome.lower()}" for outcome, count in outcomes.items()]
    selected = re.search(r"(\d+) selected", log)
    if left := selected and int(selected[1]) - outcomes.total():
        under_way = re.search(r"^\S*?([^/\s]+::\S+) *$", log, re.MULTILINE)
        counts.append(f"{left} not run" + (f", from {under_way[1]} on" if under_way else ""))
    if broken := re.search(r"^.*collected \d+ items? / (\d+) error", log, re.MULTILINE):
        counts.append(f"{broken[1]} files could not be imported")
    detail = ", ".join(counts) or "no test ran"
    if broken or outcomes["FAILED"] or outcomes["ERROR"]:
        return Verdict.FAILED, detail
    return Verdict.PASSED if outcomes["PASSED"] and not left else Verdict.UNFINISHED, detail
