"""What mpiexec starts for each rank.

    mpiexec -- shim -- keeper -- rank -- loader workers, ...

mpiexec ends a job by killing the shim's process group without warning. The keeper has a session of
its own, so it lives to clean up. If the keeper is killed instead, the shim cleans up.
"""

import contextlib
import os
import signal
import sys

from dpl_launcher import leftovers, process_tree
from dpl_launcher.errors import LaunchError
from dpl_launcher.keeper import keep_rank

_OUTLIVED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def main() -> int:
    for number in _OUTLIVED_SIGNALS:  # a scheduler signals every process; the rank decides
        signal.signal(number, lambda *_: None)
    daemon = os.getppid()
    scratch_choices = leftovers.scratch_choices()
    lifeline, held_by_shim = os.pipe()
    keeper = os.fork()
    process_tree.adopt_orphans()
    try:
        if keeper:
            return 0 if os.waitpid(keeper, 0)[1] == 0 else 1
        os.close(held_by_shim)
        os.setsid()
        keep_rank(lifeline, daemon, scratch_choices)
        return 0
    except LaunchError as error:
        with contextlib.suppress(OSError):
            print(f"dpl-run: on {os.uname().nodename}: {error}", file=sys.stderr, flush=True)
        return 1
    finally:
        process_tree.end_descendants()
        leftovers.remove(scratch_choices)


if __name__ == "__main__":
    os._exit(main())  # nothing is buffered, and the job's end waits for this process
