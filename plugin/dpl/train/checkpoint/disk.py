"""Replaces files atomically, syncs and locks them, and says why a write has failed."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def path_from(given: str | os.PathLike[str]) -> Path:
    return Path(given).expanduser().absolute()


def refuse_dangling_link(path: Path) -> None:
    """A link to a disk that is not mounted must not pass for a run that has yet to begin."""
    for each in (path, *path.parents):
        if each.is_symlink() and not each.exists():
            reason = f"it is a link to {os.readlink(each)}, which does not exist"
            raise FileNotFoundError(errno.ENOENT, reason, str(each))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[tuple[IO[bytes], Path]]:
    """Yields a file that then replaces `path`, and a path by which to read it meanwhile.

    Where possible the file has no name until it is whole, so that a kill leaves nothing.
    """
    prefix = f".{path.name[:50]}.{zlib.crc32(os.fsencode(path.name)):08x}."  # names have a limit
    with contextlib.ExitStack() as cleanup:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        for name in os.listdir(folder):
            if name.startswith(prefix) and name.endswith(".partial"):  # left by a killed job?
                with contextlib.suppress(OSError), claimed(path.with_name(name)):
                    path.with_name(name).unlink()
        partial = path.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
        cleanup.callback(partial.unlink, missing_ok=True)
        descriptor, reachable_as = _open_new(partial)
        file = cleanup.enter_context(open(descriptor, "wb"))
        hold(descriptor)
        with contextlib.suppress(OSError):
            shutil.copymode(path, reachable_as)
        yield file, reachable_as
        file.flush()
        os.fsync(descriptor)
        if reachable_as != partial:
            os.link(reachable_as, partial.name, dst_dir_fd=folder, follow_symlinks=True)
        partial.replace(path)
    sync(path.parent)


def _open_new(partial: Path) -> tuple[int, Path]:
    if hasattr(os, "O_TMPFILE"):  # Linux alone
        with contextlib.suppress(OSError):
            descriptor = os.open(partial.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
            return descriptor, Path(f"/proc/self/fd/{descriptor}")
    return os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666), partial


def write(path: Path, data: bytes) -> None:
    with replacing(path) as (file, _):
        file.write(data)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def hold(descriptor: int, lock: int = fcntl.LOCK_SH) -> None:
    """Marks an open file as in use until it is closed. It waits while the file is `claimed`."""
    try:
        fcntl.flock(descriptor, lock)
    except BlockingIOError:
        raise
    except OSError:  # this file system has no locks, and a single job needs none
        pass


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keeps others from using a file. Raises BlockingIOError if somebody holds it."""
    with path.open("r+b") as file:  # NFS gives this lock only to a writer
        hold(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def failure_to_write(error: BaseException, checkpoint: Path) -> OSError | None:
    """Finds the system's error. torch's attempt to finish its archive raises over that."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__ if isinstance(cause, RuntimeError) else None
    if cause is None or cause.errno is None:
        return None
    return OSError(cause.errno, f"cannot save the checkpoint: {cause.strerror}", str(checkpoint))
