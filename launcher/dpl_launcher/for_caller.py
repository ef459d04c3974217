"""Runs dpl-run for `dpl.run`. If the caller is killed, it ends the job and removes its folder.

python -m dpl_launcher.for_caller CALLERS_PID FOLDER ARGUMENT...
"""

import os
import shutil
import signal
import sys

from dpl_launcher import cli
from dpl_launcher.ipc import process_tree


def main(caller: int, folder: str, arguments: list[str]) -> int:
    # Until dpl-run takes the signal over, it must still pass through the `finally` below.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        process_tree.die_with_parent(signal.SIGTERM)
        return cli.main(arguments) if os.getppid() == caller else 1
    finally:
        if os.getppid() != caller:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
