"""Starts the shims of this host's ranks without mpiexec, where each host has its own dpl-run."""

import os
import subprocess
from collections.abc import Callable, Mapping

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import process_tree
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.mpiexec.command import SHIM
from dpl_launcher.plan.environment import inheritable
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import env_vars


class Shims:
    """Stands where `MpiexecProcess` would. If dpl-run dies, the agents notice and clean up."""

    def __init__(
        self,
        loop: EventLoop,
        job: Job,
        variables: Mapping[str, str],
        on_output: Callable[[bytes], None],
    ) -> None:
        self._loop = loop
        self._on_output = on_output
        environ = inheritable(os.environ)
        self._output, writer = os.pipe()
        try:
            self._shims = [
                subprocess.Popen(
                    SHIM,
                    env={**environ, **variables, env_vars.PLACE: f"{rank}/{job.size}"},
                    stdin=subprocess.DEVNULL,
                    stdout=writer,
                    stderr=writer,
                    start_new_session=True,
                )
                for rank in job.own_ranks
            ]
        except OSError as error:
            why = process_tree.why_no_process(error)
            raise LaunchError(f"cannot start {SHIM[0]}: {why}") from None
        finally:
            os.close(writer)
        loop.watch(self._output, self._read)

    @property
    def status(self) -> int | None:
        """Returns 1 once a shim has failed, and 0 once all have ended."""
        codes = {shim.poll() for shim in self._shims}
        return 1 if any(codes) else None if None in codes else 0

    def ask_to_end(self) -> None:
        for shim in self._shims:
            shim.kill()

    def close(self) -> None:
        for shim in self._shims:
            shim.wait()
        self._loop.forget(self._output)
        os.close(self._output)

    def _read(self) -> None:
        if data := os.read(self._output, 1 << 16):
            self._on_output(data)
        else:
            self._loop.forget(self._output)
