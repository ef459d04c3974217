"""Writes, checks and parses the checkpoint file, in one process."""

import errno
import os
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils.serialization import config

from dpl.errors import DplError
from dpl.train.checkpoint import disk, encoding
from dpl.train.checkpoint.state import OWN_ENTRY

VERSION = 4  # which this release writes, and the newest that it reads
_DOS_FOLDER = 0x10


def write(path: Path, contents: dict[str, Any]) -> None:
    """Writes atomically: `path` holds either what it held or a whole file that loads."""
    try:
        real = Path(os.path.realpath(path))
        if real.exists() and not real.is_file():
            raise OSError(errno.EINVAL, "that is not a regular file")
        real.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(real) as (file, reachable_as):
            try:
                with config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
                    encoding.serialize(contents, file)
                file.flush()
                torch.load(reachable_as, "cpu", weights_only=True, mmap=True)
            except (pickle.PickleError, TypeError, AttributeError):
                for name, value in contents.items():
                    encoding.reloaded(value, name)  # which names the culprit
                raise
    except (OSError, RuntimeError) as error:
        if failure := disk.failure_to_write(error, path):
            raise failure from None
        raise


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

    All come to the CPU. `from_gpu` gets the address of each storage that was saved from a GPU,
    which before version 4 is all that a file says of devices.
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
