"""Writes and reads the checkpoint file, in one process. docs/checkpoints.md states the format."""

import contextlib
import errno
import io
import os
import pickle
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch.utils.serialization import config

from dpl.errors import DplError
from dpl.train.dtensors import is_dtensor

VERSION = 3  # which this release writes, and the newest that it reads
OWN_ENTRY = "dpl"
_DOS_FOLDER = 0x10


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would write this rank's shard alone, and load it without complaint."""
        if is_dtensor(value):
            raise _Ungathered
        return NotImplemented


class _Ungathered(pickle.PicklingError):
    pass


_PICKLE = SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def write(path: Path, contents: dict[str, Any]) -> None:
    """Writes atomically: `path` holds either what it held or a whole file that loads."""
    try:
        with _replacing(path) as (file, reachable_as):
            try:
                _serialize(contents, file)
                torch.load(reachable_as, "cpu", weights_only=True, mmap=True)
            except (pickle.PickleError, TypeError, AttributeError):
                for name, value in contents.items():
                    _check_loadable(name, value)
                raise
    except (OSError, RuntimeError) as error:
        # When a write fails, torch's attempt to finish the archive raises over it.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or isinstance(error, DplError):
            raise
        reason = f"cannot save the checkpoint: {cause.strerror}"
        raise OSError(cause.errno, reason, str(path)) from None


def _serialize(contents: Any, file: IO[bytes]) -> None:
    with config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(contents, file, _PICKLE)
    file.flush()


def _check_loadable(name: str, value: Any) -> None:
    trial = io.BytesIO()
    try:
        _serialize(value, trial)
        trial.seek(0)
        torch.load(trial, "cpu", weights_only=True)
    except _Ungathered:
        raise DplError(
            f"cannot save {name!r}: it holds a DTensor where dpl cannot gather it, and rank 0 has "
            "only a shard. Keep it in a state dict, or in lists, tuples and dicts"
        ) from None
    except Exception as error:
        raise unloadable(name, error) from None


def unloadable(name: str, error: Exception) -> DplError:
    """Explains why a trial of loading a value has failed."""
    culprit = re.search(r"GLOBAL (\S+)", str(error))
    return DplError(
        f"cannot save {name!r}: torch.load(weights_only=True) would not read it back "
        f"({culprit[1] if culprit else error}). Save tensors, numbers and strings, "
        "or lists, tuples and dicts of them"
    )


def _open_new(partial: Path) -> tuple[int, Path]:
    """Opens a file, as `partial` unless it can do without a name. Also returns a path to it."""
    if hasattr(os, "O_TMPFILE"):  # Linux alone
        with contextlib.suppress(OSError):
            descriptor = os.open(partial.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
            return descriptor, Path(f"/proc/self/fd/{descriptor}")
    return os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666), partial


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[tuple[IO[bytes], Path]]:
    """Yields a file that then replaces `path`. Where possible it has no name until it is whole."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "that is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:50]}.{zlib.crc32(os.fsencode(path.name)):08x}."  # names have a limit
    with contextlib.ExitStack() as cleanup:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        for name in os.listdir(folder):
            if name.startswith(prefix) and name.endswith(".partial"):  # left by a killed job
                path.with_name(name).unlink(missing_ok=True)
        partial = path.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
        cleanup.callback(partial.unlink, missing_ok=True)
        descriptor, reachable_as = _open_new(partial)
        file = cleanup.enter_context(open(descriptor, "wb"))
        with contextlib.suppress(OSError):
            shutil.copymode(path, reachable_as)
        yield file, reachable_as
        os.fsync(descriptor)
        if reachable_as != partial:
            os.link(reachable_as, partial.name, dst_dir_fd=folder, follow_symlinks=True)
        partial.replace(path)
        with contextlib.suppress(OSError):  # some file systems cannot sync a folder
            os.fsync(folder)


def check(path: Path, data: IO[bytes]) -> None:
    """Compares the archive's checksums. torch.load does not, so it would take damaged tensors."""
    try:
        with zipfile.ZipFile(data) as archive:
            marked = (e.filename for e in archive.infolist() if e.external_attr & _DOS_FOLDER)
            if damaged := archive.testzip() or next(marked, None):
                raise zipfile.BadZipFile(f"its part {damaged} has changed")
    except MemoryError:
        raise
    except Exception as error:
        raise _damaged(path, str(error)) from error


def parse(path: Path, data: IO[bytes] | Path, from_gpu: set[int]) -> dict[str, Any]:
    """Given a path, it maps the tensors rather than read them.

    All come to the CPU. `from_gpu` gets the address of each storage that was saved from a GPU.
    """

    def keep_on_cpu(storage: Any, location: str) -> Any:
        if location != "cpu":
            from_gpu.add(storage.data_ptr())
        return storage

    def load(place: Any) -> Any:
        from_gpu.clear()
        if not isinstance(data, Path):
            data.seek(0)
        return torch.load(data, place, weights_only=True, mmap=isinstance(data, Path))

    try:
        try:
            contents = load(keep_on_cpu)
        except RuntimeError:  # torch takes no function for a file with a tensor that wraps others
            contents = load("cpu")
    except pickle.UnpicklingError as error:
        raise _damaged(path, "it holds objects that are not safe to load") from error
    except (RuntimeError, ValueError) as error:
        raise _damaged(path, str(error)) from error
    own = contents.get(OWN_ENTRY) if isinstance(contents, dict) else None
    if not isinstance(own, dict) or not isinstance(version := own.get("version"), int):
        raise DplError(f"{path} was not written by dpl.save(); read it with torch.load()")
    if version > VERSION:
        raise DplError(
            f"{path} has checkpoint format {version}, and this dpl reads up to {VERSION}; "
            "upgrade dpl"
        )
    if not (isinstance(own.get("objects"), list) and own.get("random")):
        raise _damaged(path, f"its entry {OWN_ENTRY!r} is incomplete")
    return dict(contents)


def _damaged(path: Path, reason: str) -> DplError:
    return DplError(f"{path} is damaged, or is not a checkpoint: {reason}")
