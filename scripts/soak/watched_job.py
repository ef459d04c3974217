"""Runs train.py under dpl-run, on one host or two, and follows its output and its processes."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

DPL_RUN = Path(sys.executable).with_name("dpl-run")
TRAIN = Path(__file__).with_name("train.py")
PATIENCE = 180
_MARK = "DPL_SOAK"

Found = TypeVar("Found")


class Place:
    """This host, or the tests' two hosts made of namespaces."""

    def __init__(self, ranks: int, hosts: Any = None) -> None:
        self.ranks = ranks
        self._hosts = hosts
        self._mark = os.urandom(8).hex()
        self._older_files = self._files()

    def start(self, *arguments: object, **streams: Any) -> subprocess.Popen[str]:
        command = [DPL_RUN, "-np", self.ranks, *arguments]
        if self._hosts:
            layout = f"n1:{self.ranks // 2},n2:{self.ranks - self.ranks // 2}"
            command = self._hosts.dpl_run_command("-H", layout, *arguments)
        environ = os.environ | {_MARK: self._mark}
        return subprocess.Popen(list(map(str, command)), env=environ, text=True, **streams)

    def processes(self) -> list[psutil.Process]:
        found = []
        hosts = self._hosts
        on_hosts = (
            {pid for host in hosts.addresses for pid in hosts.processes(host)} if hosts else ()
        )
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid in on_hosts or process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def leftovers(self) -> list[str]:
        deadline = time.monotonic() + 10
        while True:
            found = [*map(str, self.processes()), *sorted(self._files() - self._older_files)]
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.1)

    def _files(self) -> set[str]:
        """On this host other programs make files too, so only the two hosts' are counted."""
        hosts = self._hosts.addresses if self._hosts else ()
        found = {f"{host}:{path}" for host in hosts for path in self._hosts.temporary_files(host)}
        return {path for path in found if "/torchinductor_" not in path}  # torch's own cache


def role_of(process: psutil.Process) -> str:
    def is_shim(each: psutil.Process | None) -> bool:
        return each is not None and each.cmdline()[1:] == ["-P", "-m", "dpl_launcher.agent.shim"]

    with contextlib.suppress(psutil.Error):
        parent = process.parent()
        if not is_shim(process):
            names = {"hydra_pmi_proxy": "daemon", "prted": "daemon", "mpiexec": "mpiexec"}
            is_rank = is_shim(parent) and str(TRAIN) in process.cmdline()
            return "rank" if is_rank else names.get(process.name(), "")
        if not is_shim(parent):
            return "shim"
        return "agent" if os.getsid(process.pid) == process.pid else ""
    return ""


class WatchedJob:
    def __init__(self, place: Place, folder: Path, epochs: int, *options: object) -> None:
        self.place, self.folder = place, folder
        self.resumed_at: dict[int, int] = {}
        self.reading = threading.Event()
        self.reading.set()
        self._told: dict[tuple[str, int], list[float]] = {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.first_step_at: dict[int, float] = {}  # by attempt
        self.struck_at: dict[int, tuple[Any, float]] = {}  # the fault that ended each, and when
        self._arguments = *options, TRAIN, folder, epochs
        self._requeues = 0
        self._start()

    def _start(self) -> None:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": self._log}
        self.process = self.place.start(*self._arguments, **streams)
        self._reader = threading.Thread(target=self._read, args=[self.attempt], daemon=True)
        self._reader.start()

    def requeue(self) -> None:
        """Waits for the job's end, and runs it again."""
        self.wait()
        self._requeues += 1
        self._start()

    def __enter__(self) -> "WatchedJob":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        if failure:
            sys.stderr.write(self.log)
        self._log.close()

    @property
    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def attempt(self) -> int:
        return self.log.count("dpl-run: restart ") + self._requeues

    def told(self, event: str, attempt: int) -> list[float]:
        return self._told.get((event, attempt), [])

    def until(self, find: Callable[[], Found], what: str) -> Found:
        deadline = time.monotonic() + PATIENCE
        while True:
            is_over = self.process.poll() is not None and not self._reader.is_alive()
            if found := find():
                return found
            if is_over or time.monotonic() > deadline:
                raise RuntimeError(f"waited in vain for {what}; status {self.process.poll()}")
            time.sleep(0.003)

    def wait(self) -> int:
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def _read(self, earlier_attempts: int) -> None:
        for line in self.process.stdout or ():
            self.reading.wait()
            if not line.startswith("chatter"):
                event, restarts, value = line.split()
                attempt = earlier_attempts + int(restarts)
                self._told.setdefault((event, attempt), []).append(float(value))
                if event == "resumed":
                    self.resumed_at[attempt] = int(value)
                elif event == "stepped":
                    self.first_step_at.setdefault(attempt, time.monotonic())


def set_limit(folder: Path, progress: float) -> None:
    (folder / "limit.new").write_text(str(progress))
    (folder / "limit.new").replace(folder / "limit")
