"""Chooses and makes the temporary folder of a rank."""

import contextlib
import os
from collections.abc import Iterable

from dpl_launcher.errors import LaunchError

# multiprocessing keeps sockets there, whose paths may have 107 bytes.
_LONGEST_PATH = 107 - len("/listener-12345678")


def candidates() -> list[str]:
    """Returns the paths that a rank's temporary folder may take, best first. Makes nothing."""
    name = f"dpl-{os.urandom(4).hex()}"
    parents = filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm"))
    paths = []
    for parent in parents:
        with contextlib.suppress(FileNotFoundError):  # a relative path, in a deleted folder
            paths.append(os.path.join(os.path.abspath(parent), name))
    return sorted(paths, key=lambda path: len(os.fsencode(path)) > _LONGEST_PATH)


def make_folder(choices: Iterable[str]) -> str:
    for path in choices:
        with contextlib.suppress(OSError):
            os.mkdir(path, 0o700)
            return path
    raise LaunchError("cannot make a temporary folder in TMPDIR, /tmp or /dev/shm")
