"""Starts, signals and inspects the process that runs the user's program."""

import contextlib
import mmap
import os
import signal
import socket
import time
from collections.abc import Sequence
from typing import Any

from dpl_launcher.ipc import process_tree
from dpl_launcher.ipc.wire import Link
from dpl_launcher.runtime import deadline_clock, env_vars, reporting, save_orders, stack_requests
from dpl_launcher.runtime.accounting import ledger
from dpl_launcher.runtime.anonymous_file import anonymous_file


class RankProcess:
    def __init__(
        self,
        executable: str,
        argv: Sequence[str],
        environ: dict[str, str],
        cpus: Sequence[int],
        terminals: Sequence[Sequence[int] | None],
        reads_stdin: bool,
    ) -> None:
        """Starts the rank.

        `terminals` has the rows and columns of stdout and of stderr, or None for a pipe.
        """
        own_end, ranks_end = socket.socketpair()
        self.link = Link(own_end)
        self.python_pid: int | None = None  # differs from pid below a wrapper script
        self.stopped = False
        self.is_saving = False
        self._stacks = anonymous_file("dpl-stacks")
        self._stacks_read = 0
        self._oom_kills = _oom_kills()
        self._ledger = anonymous_file("dpl-ledger")
        os.ftruncate(self._ledger, ledger.SIZE)
        self._ended_at: float | None = None

        self.stdin: int | None = None
        if reads_stdin:
            stdin, self.stdin = os.pipe()
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        readers, writers = zip(*map(_open_output, terminals), strict=True)
        self.outputs: dict[int, int] = dict(enumerate(readers, 1))
        channel = ranks_end.detach()
        clock = deadline_clock.share()
        orders, self._orders = os.pipe()
        self._stack_requests, requests = stack_requests.make_channel()
        others = [self._stacks, clock, orders, requests, self._ledger]
        address = ":".join(map(str, [channel, os.fstat(channel).st_ino, *others]))

        # fork and exec keep the descriptor through which MPI reaches mpiexec.
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _enter_rank(cpus, [stdin, *writers], [channel, *others])
                os.execve(executable, list(argv), environ | {env_vars.REPORT: address})
            except OSError as error:
                os.write(2, f"cannot execute {executable}: {error.strerror}\n".encode())
            finally:
                os._exit(126)
        for fd in (stdin, *writers, channel, clock, orders, requests):
            os.close(fd)
        for fd in (*readers, self.stdin):
            if fd is not None:
                os.set_blocking(fd, False)

    def signal(self, number: int, whole_group: bool) -> None:
        with contextlib.suppress(OSError):
            if whole_group or self.python_pid is None:
                os.killpg(self.pid, number)
            else:
                os.kill(self.python_pid, number)

    def order_save(self, missing: Sequence[int], seconds: float) -> None:
        """Wakes the rank for that, if it is stopped."""
        self.is_saving = True
        with contextlib.suppress(OSError):
            os.write(self._orders, save_orders.encode(missing, seconds))
        self.signal(signal.SIGCONT, whole_group=True)

    def may_yet_catch_sigterm(self) -> bool:
        """Tells whether the rank is a Python script with no handler for SIGTERM so far."""
        return self.python_pid is not None and not self._catches(signal.SIGTERM)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP, whole_group=True)
        changes = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        for _ in range(50):
            if self.stopped or os.waitid(os.P_PID, self.pid, changes):
                return
            time.sleep(0.002)

    def poll(self) -> dict[str, Any] | None:
        """Reaps children, orphans included, and describes the rank's end if it has just ended."""
        ending = None
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status, usage = child
                if pid != self.pid:
                    continue
                self.stopped = os.WIFSTOPPED(status)
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    self._ended_at = time.monotonic()
                    ending = {
                        "code": os.waitstatus_to_exitcode(status),
                        "stack": self._read_stacks(),
                        "peak_memory": usage.ru_maxrss * 1024,
                        "out_of_memory": _oom_kills() > self._oom_kills,
                    }
        return ending

    def read_ledger(self) -> ledger.Reading | None:
        content = os.pread(self._ledger, ledger.SIZE, 0)
        return ledger.read(content, self._ended_at or time.monotonic())

    def resident_memory(self) -> int | None:
        if self._ended_at is None:
            path = f"/proc/{self.python_pid or self.pid}/statm"
            with contextlib.suppress(OSError), open(path) as pages:
                return int(pages.read().split()[1]) * mmap.PAGESIZE
        return None

    def python_stack(self, wake: bool, is_writing: bool) -> str:
        """Returns the rank's Python stacks, or "" if it cannot tell.

        With `wake` the job is ending, so we may disturb the rank, and wake one that is stopped.
        """
        if self._ended_at or self.python_pid is None or (self.stopped and not wake):
            return ""
        if not wake and (text := stack_requests.ask(self._stack_requests)):
            return text
        # The signal would cut a write short, and unbuffered Python drops the rest.
        # After an exec, or late in the rank's shutdown, the signal would kill it.
        if (is_writing and not wake) or not self._catches(reporting.stack_signal()):
            return ""
        self._read_stacks()
        self.signal(reporting.stack_signal(), whole_group=False)
        if wake:
            self.signal(signal.SIGCONT, whole_group=False)
        text = ""
        for _ in range(15):  # the dump comes in many small writes
            time.sleep(0.03)
            more = self._read_stacks()
            if text and not more:
                break
            text += more
        return text

    def _catches(self, number: int) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{self.python_pid}/status", "rb") as status:
            caught = int(status.read().partition(b"SigCgt:")[2].split()[0], 16)
            return bool(caught >> (number - 1) & 1)
        return False

    def _read_stacks(self) -> str:
        data = os.pread(self._stacks, 1 << 20, self._stacks_read)
        self._stacks_read += len(data)
        return data.decode(errors="replace")


def _enter_rank(cpus: Sequence[int], standard: Sequence[int], inherited: Sequence[int]) -> None:
    signal.set_wakeup_fd(-1)
    os.setpgid(0, 0)
    process_tree.die_with_parent(signal.SIGKILL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them; other programs do not
        signal.signal(number, signal.SIG_DFL)
    for target, fd in enumerate(standard):
        os.dup2(fd, target)
    for fd in inherited:
        os.set_inheritable(fd, True)
    if cpus:
        os.sched_setaffinity(0, cpus)


def _open_output(terminal: Sequence[int] | None) -> tuple[int, int]:
    """Opens a pipe for a rank's output, or a terminal if the user has one.

    Progress bars and colours need a terminal.
    """
    if terminal is None:
        return os.pipe()
    import termios

    try:
        reader, writer = os.openpty()
    except OSError:
        return os.pipe()
    attributes = termios.tcgetattr(writer)
    attributes[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, attributes)
    termios.tcsetwinsize(writer, (terminal[0], terminal[1]))
    return reader, writer


def _oom_kills() -> int:
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        for line in counters:
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
