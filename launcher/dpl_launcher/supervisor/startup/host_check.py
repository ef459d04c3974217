"""Finds out why hosts do not report at the start, since mpiexec hangs or does not say."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import partial

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import process_tree
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.runtime.mpi.library import Mpi
from dpl_launcher.runtime.wording import name_hosts

_KEPT_BYTES = 1 << 16
_AT_ONCE = 32
_MOST_LINES = 8
_MARK = "dpl-run: "


def describe_problems(problems: dict[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for host, problem in problems.items():
        groups.setdefault(problem, []).append(host)
    lines = [f"host {name_hosts(hosts)} {problem}" for problem, hosts in groups.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    return "\n  ".join(lines)


class HostCheck:
    """Runs a short test on each host through the remote shell, without blocking the loop."""

    def __init__(
        self, loop: EventLoop, shell: Sequence[str], mpi: Mpi, hosts: Iterable[str]
    ) -> None:
        self.problems: dict[str, str] = {}
        self._loop = loop
        self._shell = shell
        self._queue = list(hosts)[::-1]
        self._unanswered = dict.fromkeys(reversed(self._queue))
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._script = "; ".join(
            f"test -x {shlex.quote(path)} || echo {shlex.quote(f'{_MARK}lacks {what} {path}')}"
            for what, path in (("the interpreter", sys.executable), ("the MPI of", mpi.mpiexec))
        )
        self._start_more()

    @property
    def finished(self) -> bool:
        return not self._running

    def findings(self, silence: str | None) -> dict[str, str]:
        """Returns what is wrong with each host.

        `silence` is said of those that have yet to answer.
        """
        return (dict.fromkeys(self._unanswered, silence) if silence else {}) | self.problems

    def close(self) -> None:
        for fd, process in self._running.items():
            self._loop.forget(fd)
            os.close(fd)
            process.kill()
            process.wait()
        self._running.clear()

    def _start_more(self) -> None:
        while self._queue and len(self._running) < _AT_ONCE:
            host = self._queue.pop()
            reader, writer = os.pipe()
            try:
                self._running[reader] = subprocess.Popen(
                    [*self._shell, host, self._script],
                    stdin=subprocess.DEVNULL,
                    stdout=writer,
                    stderr=writer,
                    start_new_session=True,
                    preexec_fn=partial(process_tree.die_with_parent, signal.SIGKILL),
                )
            except OSError as error:
                os.close(reader)
                self.close()
                why = process_tree.why_no_process(error)
                raise LaunchError(f"cannot start {self._shell[0]}: {why}") from None
            finally:
                os.close(writer)
            self._loop.watch(reader, partial(self._read, reader, host, bytearray()))

    def _read(self, fd: int, host: str, said: bytearray) -> None:
        if data := os.read(fd, 1 << 16):
            said += data
            del said[:-_KEPT_BYTES]  # a login script may print without end
            return
        self._loop.forget(fd)
        os.close(fd)
        status = self._running.pop(fd).wait()
        lines = said.decode(errors="replace").strip().splitlines()
        lacks = [line.removeprefix(_MARK) for line in lines if line.startswith(_MARK)]
        if status:
            self.problems[host] = (
                f"cannot be reached ({lines[-1] if lines else f'status {status}'})"
            )
        elif lacks:
            self.problems[host] = lacks[0]
        del self._unanswered[host]
        self._start_more()
