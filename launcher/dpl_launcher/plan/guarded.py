"""Runs a user's command line so that nothing it has started outlives dpl-run.

A parent-death signal would reach its shell alone. So this module stands between them, as a program.
"""

import os
import select
import signal
import subprocess
import sys
import time
from functools import partial

from dpl_launcher.ipc import process_tree

_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def run_guarded(command_line: str, seconds: float, most_bytes: int) -> tuple[int, bytes]:
    """Runs a command line in a shell, and returns its status and standard output.

    Raises subprocess.TimeoutExpired after `seconds`, and OverflowError past `most_bytes`.
    """
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, command_line],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        preexec_fn=partial(process_tree.die_with_parent, signal.SIGTERM),
    ) as guard:
        assert guard.stdout
        output, deadline, pipe = bytearray(), time.monotonic() + seconds, guard.stdout.fileno()
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        try:
            while True:
                if (left := deadline - time.monotonic()) < 0 or not poll.poll(1000 * left):
                    raise subprocess.TimeoutExpired(command_line, seconds)
                if not (more := os.read(pipe, 1 << 20)):
                    return guard.wait(left), bytes(output)
                output += more
                if len(output) > most_bytes:
                    raise OverflowError
        finally:
            guard.terminate()
            guard.wait()  # before the pipe closes, or the script would complain of that


def _end(number: int, _: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
    process_tree.end_descendants()
    os._exit(128 + number)


if __name__ == "__main__":
    process_tree.adopt_orphans()
    for ending in _ENDING_SIGNALS:
        if ending == signal.SIGTERM or signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, _end)
    sys.exit(process_tree.shell_status(subprocess.call(sys.argv[1], shell=True)))
