"""Forks the mpiexec guard, and gives the supervisor mpiexec's output and status."""

import contextlib
import gc
import os
import re
import signal
import socket
import sys
from collections.abc import Callable, Collection, Mapping

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import process_tree, secret
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link
from dpl_launcher.mpiexec.command import build_command, mpiexec_environment, whole_shell
from dpl_launcher.mpiexec.guard import guard_mpiexec
from dpl_launcher.mpiexec.relay import REFUSAL, relay_script
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.anonymous_file import anonymous_file
from dpl_launcher.runtime.mpi.library import Mpi


class MpiexecProcess:
    def __init__(
        self,
        loop: EventLoop,
        job: Job,
        mpi: Mpi,
        variables: Mapping[str, str],
        on_output: Callable[[bytes], None],
    ) -> None:
        self._loop = loop
        self._on_output = on_output
        self._status: int | None = None
        self._refused = False
        self._files: list[int] = []  # in memory, so that none can stay behind
        relay, form = self._hide_secret(job, mpi, variables[env_vars.SECRET])
        hostfile = anonymous_file("dpl-hosts")
        command = build_command(job, mpi, f"/proc/self/fd/{hostfile}", relay)
        with open(hostfile, "w", closefd=False) as file:
            file.write(command.hostfile)
        environ = mpiexec_environment(job, command, os.environ)
        environ |= {**variables, env_vars.SECRET: form}
        self._output, writer = os.pipe()
        own_end, guards_end = socket.socketpair()
        self._guard_link = Link(own_end)

        try:
            self._guard = os.fork()  # a second interpreter would slow every start
        except OSError as error:
            why = process_tree.why_no_process(error)
            raise LaunchError(f"cannot start {mpi.mpiexec}: {why}") from None
        if self._guard == 0:
            try:
                # Without a reader, its last words would kill mpiexec before it has cleaned up.
                _leave_dpl_run(writer, kept=(self._output, hostfile, guards_end.fileno()))
                os._exit(guard_mpiexec(command.argv, environ, hostfile, Link(guards_end)))
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
        guards_end.close()
        os.close(writer)
        os.close(hostfile)
        loop.watch(self._output, self._read)
        for answer in self._guard_link.receive() or ():
            if answer["kind"] == "failed":
                self.close()
                raise LaunchError(f"cannot start {mpi.mpiexec}: {answer['reason']}")

    @property
    def status(self) -> int | None:
        if self._status is None:
            self._reap(os.WNOHANG)
        return self._status

    def ask_to_end(self) -> None:
        self._guard_link.send("end")

    def close(self) -> None:
        if self.status is None:
            os.kill(self._guard, signal.SIGKILL)
            self._reap()
        self._guard_link.socket.close()
        self._loop.forget(self._output)
        for fd in (self._output, *self._files):
            os.close(fd)

    def _hide_secret(self, job: Job, mpi: Mpi, key: str) -> tuple[str | None, str]:
        """Returns the remote shell's stand-in, if any, and the secret in the form for mpiexec.

        mpiexec sends that in clear, so it is the secret itself only where nobody can listen.
        """
        may_show = job.is_local or job.settings.trusted_network
        if shell := whole_shell(job, mpi):
            key_file = self._publish("dpl-secret", f"{key}\n", 0o400)
            relay = self._publish("dpl-rsh", relay_script(job, shell, key_file), 0o500)
            if os.access(relay, os.X_OK):
                return relay, key if may_show else key_file
        if may_show:
            return None, key
        credential = secret.seal_with_munge(key) if job.scheduler == "Slurm" else None
        return None, credential or secret.seal_with_users_key(key)

    def _publish(self, label: str, text: str, mode: int) -> str:
        """Returns the path of a new file, which holds for all of this user's processes here."""
        self._files.append(fd := anonymous_file(label))
        with open(fd, "wb", closefd=False) as file:
            file.write(os.fsencode(text))
        with contextlib.suppress(PermissionError):  # code may not run from memory here
            os.fchmod(fd, mode)
        return f"{os.path.realpath('/proc/self')}/fd/{fd}"

    def _reap(self, options: int = 0) -> None:
        ended, status = os.waitpid(self._guard, options)
        if ended:
            self._status = process_tree.shell_status(os.waitstatus_to_exitcode(status))

    def _read(self) -> None:
        if not (data := os.read(self._output, 1 << 16)):
            self._loop.forget(self._output)
        elif self._refused:
            return  # mpiexec's complaints about its end are only noise
        elif refusal := re.search(f"{REFUSAL}.*\n".encode(), data):
            self._refused = True
            self._on_output(refusal[0])
            self.ask_to_end()  # it would wait for that host's daemon
        else:
            self._on_output(data)


def _leave_dpl_run(output: int, kept: Collection[int]) -> None:
    """Closes the guard's copies of dpl-run's terminal, pipes and sockets.

    Then they all close when dpl-run dies.
    """
    signal.set_wakeup_fd(-1)
    gc.disable()  # a collected socket would close whatever has its number by then
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in kept:
            with contextlib.suppress(OSError):  # the listing's own
                os.close(fd)
