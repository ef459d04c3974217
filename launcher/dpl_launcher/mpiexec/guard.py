"""Runs mpiexec as its child, and ends it when dpl-run asks for that or dies.

A parent-death signal is not enough. While mpiexec still starts its daemons, one SIGTERM leaves Open
MPI 5 waiting for ever, and Hydra leaves its remote shells running.
"""

import contextlib
import signal
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial

from dpl_launcher.ipc import process_tree
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, Message

# Seconds to wait after each SIGTERM. At the third, Open MPI 5 removes its files and gives up.
_PATIENCE_PER_SIGNAL = (1.0, 0.1, 0.3)
_TIME_FOR_AGENTS = 4.0


def guard_mpiexec(
    argv: Sequence[str], environ: Mapping[str, str], hostfile: int, dpl_run: Link
) -> int:
    """Runs mpiexec until it ends or has to be ended, and returns its status."""
    process_tree.adopt_orphans()
    loop = EventLoop()
    loop.on_signal(signal.SIGCHLD, lambda _: None)
    heard: list[list[Message] | None] = []
    loop.watch(dpl_run.socket.fileno(), lambda: heard.append(dpl_run.receive()))
    try:
        mpiexec = subprocess.Popen(
            argv,
            env=environ,
            stdin=subprocess.PIPE,  # Hydra can die on passing an end of input to a rank
            pass_fds=[hostfile],
            start_new_session=True,
            preexec_fn=partial(process_tree.die_with_parent, signal.SIGTERM),
        )
    except OSError as error:
        dpl_run.send("failed", reason=process_tree.why_no_process(error))
        return 1
    dpl_run.send("started")
    while not heard and mpiexec.poll() is None:
        loop.run_once(None)
    code = _end(mpiexec)
    if None in heard:  # dpl-run is dead, so it cannot end what remains
        process_tree.end_descendants(_TIME_FOR_AGENTS)
    return process_tree.shell_status(code)


def _end(mpiexec: subprocess.Popen[bytes]) -> int:
    for seconds in _PATIENCE_PER_SIGNAL:
        mpiexec.terminate()
        mpiexec.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return mpiexec.wait(seconds)
    mpiexec.kill()
    return mpiexec.wait()
