"""Forks a rank's agent, and waits for it. mpiexec starts this program once for each rank.

    mpiexec -- shim -- agent -- rank -- loader workers, ...

mpiexec ends a job by killing the shim's process group without warning. The agent has a session of
its own, so it lives to clean up. If the agent is killed instead, the shim cleans up.
"""

import contextlib
import os
import signal
import sys

from dpl_launcher.agent import scratch
from dpl_launcher.agent.agent import Agent
from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import auth, cleanup, process_tree, secret
from dpl_launcher.ipc.wire import Link
from dpl_launcher.runtime import env_vars, limits
from dpl_launcher.runtime.mpi.rank_variables import read_launch

_OUTLIVED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def main() -> int:
    for number in _OUTLIVED_SIGNALS:  # a batch scheduler signals all processes; the rank decides
        signal.signal(number, lambda *_: None)
    daemon = os.getppid()
    scratch_choices = scratch.candidates()
    older_files = cleanup.all_mpi_files()
    lifeline, held_by_shim = os.pipe()
    try:
        try:
            agent = os.fork()
        except OSError as error:
            _decline(process_tree.why_no_process(error))
            return 0
        process_tree.adopt_orphans()
        if agent:
            return _wait_for(agent, older_files)
        os.close(held_by_shim)
        os.setsid()
        _run_agent(lifeline, daemon, scratch_choices)
        return 0
    except LaunchError as error:
        with contextlib.suppress(OSError):
            print(f"dpl-run: on {os.uname().nodename}: {error}", file=sys.stderr, flush=True)
        return 1
    finally:
        process_tree.end_descendants()
        cleanup.remove(scratch_choices)


def _wait_for(agent: int, older_files: set[str]) -> int:
    status = os.waitpid(agent, 0)[1]
    if os.WIFSIGNALED(status):  # it alone knew which of MPI's files are its rank's
        process_tree.end_descendants()
        cleanup.remove_unused(cleanup.all_mpi_files() - older_files)
    return 1 if status else 0


def _run_agent(lifeline: int, daemon: int, scratch_choices: list[str]) -> None:
    """Connects to the supervisor, and serves one rank until the job ends.

    `lifeline` closes when mpiexec kills the shim; `daemon` is the shim's parent.
    """
    supervisor, size = _connect()
    agent = Agent(supervisor, size, daemon, scratch_choices)
    try:
        agent.serve(lifeline)
    finally:
        agent.clean_up()


def _decline(problem: str) -> None:
    """Tells the supervisor why there is no agent, and stays until it ends the job."""
    supervisor, _ = _connect()
    supervisor.send("ready", problem=problem)
    while (messages := supervisor.receive()) is not None:
        if any(message["kind"] == "end" for message in messages):
            return


def _connect() -> tuple[Link, int]:
    """Returns the link to the supervisor, and how many ranks were launched."""
    if place := os.environ.pop(env_vars.PLACE, None):
        rank, size = map(int, place.split("/"))
    elif launch := read_launch(os.environ):
        rank, size = launch.rank, launch.size
    else:
        raise LaunchError("mpiexec gave this process no rank; try --mpi bundled")
    limits.raise_descriptor_limit(size)
    form = os.environ.pop(env_vars.SECRET)
    key = secret.read(os.environ.pop(env_vars.CARRIED_SECRET, form))
    return auth.connect(os.environ[env_vars.SUPERVISOR], key, rank), size


if __name__ == "__main__":
    os._exit(main())  # nothing is buffered, and the job's end waits for this process
