"""The running mpiexec."""

import os
import signal
import subprocess
from collections.abc import Callable, Mapping
from functools import partial

from dpl_launcher import process_tree
from dpl_launcher.errors import LaunchError
from dpl_launcher.event_loop import EventLoop
from dpl_launcher.job import Job
from dpl_launcher.mpi_library import Mpi
from dpl_launcher.mpiexec import build_command, mpiexec_environment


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
        hostfile = os.memfd_create("dpl-hosts")  # no file can stay behind
        command = build_command(job, mpi, f"/proc/self/fd/{hostfile}")
        with open(hostfile, "w", closefd=False) as file:
            file.write(command.hostfile)
        self._output, writer = os.pipe()
        try:
            self.process = subprocess.Popen(
                command.argv,
                env=mpiexec_environment(job, command, os.environ) | dict(variables),
                stdin=subprocess.PIPE,  # Hydra can die on passing an end of input to a rank
                stdout=writer,
                stderr=writer,
                pass_fds=[hostfile],
                start_new_session=True,  # Ctrl-C is for dpl-run to handle
                preexec_fn=partial(process_tree.die_with_parent, signal.SIGTERM),
            )
        except OSError as error:
            raise LaunchError(f"cannot start {mpi.mpiexec}: {error.strerror}") from None
        finally:
            os.close(writer)
            os.close(hostfile)
        loop.watch(self._output, self._read)

    @property
    def status(self) -> int | None:
        code = self.process.poll()
        return 128 - code if code is not None and code < 0 else code

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        self._loop.forget(self._output)
        os.close(self._output)

    def _read(self) -> None:
        if data := os.read(self._output, 1 << 16):
            self._on_output(data)
        else:
            self._loop.forget(self._output)
