"""Lists, checks, commits and removes the checkpoints of a folder, in one process.

Several jobs may use a folder at once. Whoever writes or reads a checkpoint holds a lock on its
manifest, and nothing is removed while that is held.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dpl.errors import DplError
from dpl.train.checkpoint import disk

VERSION = 2  # which this release writes, and the newest that it reads
MANIFEST = "dpl.json"
METADATA = ".metadata"  # torch's
UNREADABLE = "unreadable"  # an empty file, in a checkpoint that a load has had to pass over
_WHOLE = re.compile(r"checkpoint_(\d{6}|[1-9]\d{6,})")
_PARTIAL = re.compile(r"\.checkpoint_\d+\.[0-9a-f]{16}\.partial")
_DATA = re.compile(r"__\d+_\d+\.distcp")


class Damaged(Exception):
    """Says why a checkpoint cannot be used."""


class Checksum(NamedTuple):
    size: int
    crc32: int


class Manifest(NamedTuple):
    files: dict[str, Checksum]
    version: int = VERSION
    finite: bool = True  # are all trained parameters?
    writer: str = ""  # the token of the Checkpointer that wrote it
    notes: int = 0  # how often that one's save_on_failure() had been called


def new_token() -> str:
    return secrets.token_hex(8)


def path_of(folder: Path, number: int) -> Path:
    return folder / f"checkpoint_{number:06}"


def partial_of(folder: Path, number: int, token: str) -> Path:
    return folder / f".checkpoint_{number:06}.{token}.partial"


def _numbers(folder: Path) -> list[int]:
    found = filter(None, map(_WHOLE.fullmatch, os.listdir(folder)))
    return sorted((int(match[1]) for match in found), reverse=True)


def next_number(folder: Path) -> int:
    return max(_numbers(folder), default=0) + 1


def checkpoints(folder: Path) -> list[Path]:
    """Lists all that is named as a checkpoint, the newest first; or the folder, if it is one."""
    found = [path_of(folder, number) for number in _numbers(folder)]
    return [folder] if not found and is_checkpoint(folder) else found


def is_checkpoint(path: Path) -> bool:
    """True for a checkpoint's folder, even with files lost, and for a missing path named so."""
    if not path.is_dir():
        return bool(_WHOLE.fullmatch(path.name))
    return any(name in (MANIFEST, METADATA) or _DATA.fullmatch(name) for name in os.listdir(path))


def checksum_of(path: Path) -> Checksum:
    size = crc32 = 0
    block = memoryview(bytearray(1 << 18))  # small enough to stay in the processor's cache
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            size, crc32 = size + count, zlib.crc32(block[:count], crc32)
    return Checksum(size, crc32)


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        fields = json.loads((checkpoint / MANIFEST).read_bytes())
        if fields["version"] > VERSION:
            raise DplError(
                f"{checkpoint} has format {fields['version']}, and this dpl reads up to "
                f"{VERSION}; upgrade dpl"
            )
        files = {name: Checksum(**each) for name, each in fields["files"].items()}
        manifest = Manifest(**fields | {"files": files})
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        is_dangling = checkpoint.is_symlink() and not checkpoint.exists()
        raise Damaged(
            "it is a link to nothing" if is_dangling else f"it has no {MANIFEST}"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"its {MANIFEST} cannot be understood") from None
    if METADATA not in files or not all(map(_DATA.fullmatch, files.keys() - {METADATA})):
        raise Damaged(f"its {MANIFEST} lists other files than dpl writes")
    return manifest


def check(path: Path, expected: Checksum, thoroughly: bool) -> None:
    try:
        if (size := path.stat().st_size) != expected.size:
            raise Damaged(f"{path.name} has {size:,} bytes in place of {expected.size:,}")
        if thoroughly and checksum_of(path) != expected:
            raise Damaged(f"{path.name} has changed")
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None


def usable(folder: Path) -> Iterator[tuple[Path, Manifest]]:
    """Yields the checkpoints that are not known to be damaged, the newest first."""
    for number in _numbers(folder):
        with contextlib.suppress(Damaged, DplError):
            manifest = read_manifest(checkpoint := path_of(folder, number))
            for name, expected in manifest.files.items():
                check(checkpoint / name, expected, thoroughly=False)
            if not (checkpoint / UNREADABLE).exists():
                yield checkpoint, manifest


class Draft:
    """A hidden folder, which no job removes for as long as this object is open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path / MANIFEST, os.O_CREAT | os.O_RDWR, 0o666)
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False  # a save may go on in an exit hook
        disk.hold(descriptor)

    def commit(self, manifest: Manifest) -> Path:
        """Makes it the newest checkpoint, in one rename. Its other files must have been synced."""
        files = {name: each._asdict() for name, each in sorted(manifest.files.items())}
        text = json.dumps(manifest._asdict() | {"files": files}, indent=1)
        (self.path / MANIFEST).write_text(f"{text}\n")
        disk.sync(self.path / MANIFEST)
        disk.sync(self.path)
        folder, number = self.path.parent, 0
        while True:
            number = max(number + 1, next_number(folder))
            try:
                checkpoint = self.path.rename(path_of(folder, number))
                break
            except OSError as error:  # another writer may just have taken the number
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise
        disk.sync(folder)
        self.close()
        return checkpoint


def remove_abandoned_drafts(folder: Path) -> None:
    for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileNotFoundError), disk.claimed(folder / name / MANIFEST):
                pass
            # Without locks it may be in use. Its writer must then fail, and not commit a part.
            shutil.rmtree((folder / name).rename(partial_of(folder, 0, new_token())))


def prune(folder: Path, keep: int) -> None:
    """Keeps the newest `keep` checkpoints, and the newest `keep` whose weights are finite.

    It never removes a link, a checkpoint that is damaged, or one that a job is loading.
    """
    newer = finite = 0
    for checkpoint, manifest in usable(folder):
        is_kept = newer < keep or (manifest.finite and finite < keep)
        newer, finite = newer + 1, finite + manifest.finite
        if is_kept or checkpoint.is_symlink():
            continue
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            _remove(checkpoint, manifest)


def _remove(checkpoint: Path, manifest: Manifest) -> None:
    with disk.claimed(checkpoint / MANIFEST):
        if set(os.listdir(checkpoint)) <= {*manifest.files, MANIFEST}:
            # Hidden first, so that a kill leaves no part of it under a checkpoint's name.
            checkpoint = checkpoint.rename(partial_of(checkpoint.parent, 0, new_token()))
        for name in manifest.files:
            (checkpoint / name).unlink(missing_ok=True)
    (checkpoint / MANIFEST).unlink()
    with contextlib.suppress(OSError):  # it holds somebody else's file
        checkpoint.rmdir()
