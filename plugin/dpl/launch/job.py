"""Starts dpl-run on a call, waits for it, and returns the results or raises its report."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dpl.errors import DplError
from dpl.launch.call import FunctionCall
from dpl.launch.relay import Relay
from dpl_launcher.runtime.hosts import is_local, parse_hosts

_TASK = str(Path(__file__).with_name("task.py"))
_LAUNCHER = [sys.executable, "-P", "-m", "dpl_launcher.for_caller"]
_LISTS_OF_HOSTS = ("H", "host", "hosts")
_SOURCES_OF_HOSTS = ("hostfile", "machinefile", "host-discovery-script")
_ALLOCATIONS = ("SLURM_JOB_NODELIST", "PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE")


def run_on_ranks(
    call: FunctionCall, options: Mapping[str, Any], words: Sequence[str] = ()
) -> list[Any]:
    """Returns the results in rank order.

    `options` are dpl-run's, without their dashes. `words` follow those on its command line.
    """
    options = {name.replace("_", "-"): _joined(value) for name, value in options.items()}
    flags = [word for name, value in options.items() for word in _spell(name, value)]
    parent = None if _is_surely_local(options) else Path.cwd()
    with tempfile.TemporaryDirectory(prefix=".dpl-", dir=parent) as name:
        folder = Path(name)
        call.write(folder / "call")
        status, report = _launch(name, [*flags, *words, _TASK, name])
        if status:
            message = f"the job failed with status {status}"
            raise DplError(f"{message}: {report}" if report else message, _ranks_named(report))
        size, first = _result_of(0, folder)  # restarts may have changed the size
        return [first, *(_result_of(rank, folder)[1] for rank in range(1, size))]


def _joined(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else value


def _spell(name: str, value: Any) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{name}"]
    if isinstance(value, Mapping):
        return [f"--{name}={key}={each}" for key, each in value.items()]
    return [f"--{name}={value}"]


def _is_surely_local(options: Mapping[str, Any]) -> bool:
    """Tells whether all ranks will see this host's temporary folder."""
    if any(map(options.get, _SOURCES_OF_HOSTS)) or any(map(os.environ.get, _ALLOCATIONS)):
        return False
    lists = [str(options[name]) for name in _LISTS_OF_HOSTS if options.get(name)]
    return all(is_local(host.name) for text in lists for host in parse_hosts(text))


def _launch(folder: str, arguments: list[str]) -> tuple[int, str]:
    """Returns dpl-run's status and report. However it ends, the job is over."""
    with contextlib.closing(Relay()) as relay:
        launcher = subprocess.Popen(
            [*_LAUNCHER, str(os.getpid()), folder, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=relay.stdout,
            stderr=relay.stderr,
            # Or Ctrl-C would reach it twice, and a kill of our group would not let it clean up.
            start_new_session=True,
        )
        try:
            relay.forward()
            return launcher.wait(), relay.transcript.report
        except BaseException:
            launcher.send_signal(signal.SIGINT)
            relay.forward()  # it says where the ranks were; a second interrupt does not wait
            raise
        finally:
            launcher.kill()  # its ranks end with it
            launcher.wait()


def _ranks_named(report: str) -> list[int]:
    """Reads the ranks at fault, with which a report begins: "ranks 0-2, 5 on a raised ..."."""
    headlines = re.findall(r"^ranks? ([\d, -]+) on ", report, re.MULTILINE)
    runs = re.findall(r"(\d+)(?:-(\d+))?", headlines[-1]) if headlines else []
    return [rank for first, last in runs for rank in range(int(first), int(last or first) + 1)]


def _result_of(rank: int, folder: Path) -> tuple[int, Any]:
    if not (path := folder / str(rank)).exists():
        raise DplError(f"rank {rank} ended without returning from the function", [rank])
    with path.open("rb") as file:
        size, result = pickle.load(file)
    return size, result
