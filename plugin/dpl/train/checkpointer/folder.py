"""Lists, checks, commits and removes the checkpoints of a folder, in one process."""

import contextlib
import errno
import json
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from dpl.errors import DplError

VERSION = 1  # the newest that this release reads
MANIFEST = "dpl.json"
METADATA = ".metadata"  # torch's
_WHOLE = re.compile(r"checkpoint_(\d{6}|[1-9]\d{6,})")
_PARTIAL = re.compile(r"\.checkpoint_(\d+)\.[0-9a-f]{16}\.partial")
_DATA = re.compile(r"__\d+_\d+\.distcp")


class Damaged(Exception):
    """Says why a checkpoint cannot be used."""


class Seal(NamedTuple):
    """What a file must still be like."""

    size: int
    crc32: int


def path_of(folder: Path, number: int) -> Path:
    return folder / f"checkpoint_{number:06}"


def partial_of(folder: Path, number: int, token: str) -> Path:
    return folder / f".checkpoint_{number:06}.{token}.partial"


def numbers(folder: Path) -> list[int]:
    """Lists all that is named as a checkpoint, the newest first."""
    return sorted((number for number, _ in _named(folder, _WHOLE)), reverse=True)


def _named(folder: Path, pattern: re.Pattern[str]) -> Iterator[tuple[int, Path]]:
    for name in os.listdir(folder):
        if match := pattern.fullmatch(name):
            yield int(match[1]), folder / name


def seal_of(path: Path) -> Seal:
    size = crc32 = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 22):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return Seal(size, crc32)


def read_manifest(checkpoint: Path) -> dict[str, Seal]:
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise DplError(
                f"{checkpoint} has format {manifest['version']}, and this dpl reads up to "
                f"{VERSION}; upgrade dpl"
            )
        seals = {name: Seal(**seal) for name, seal in manifest["files"].items()}
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged(f"it has no {MANIFEST}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"its {MANIFEST} cannot be understood") from None
    if METADATA not in seals or not all(map(_DATA.fullmatch, seals.keys() - {METADATA})):
        raise Damaged(f"its {MANIFEST} lists other files than dpl writes")
    return seals


def check(path: Path, seal: Seal, thoroughly: bool) -> None:
    try:
        if (size := path.stat().st_size) != seal.size:
            raise Damaged(f"{path.name} has {size:,} bytes in place of {seal.size}")
        if thoroughly and seal_of(path) != seal:
            raise Damaged(f"{path.name} has changed")
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None


def write_whole(path: Path, data: bytes) -> None:
    """Whoever sees the file sees all of it."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def commit(partial: Path, checkpoint: Path, seals: dict[str, Seal]) -> None:
    """Makes a checkpoint count, in one rename. Its files must have been synced."""
    files = {name: seal._asdict() for name, seal in sorted(seals.items())}
    manifest = json.dumps({"version": VERSION, "files": files}, indent=1)
    write_whole(partial / MANIFEST, f"{manifest}\n".encode())
    _sync(partial)
    if os.path.lexists(checkpoint):
        raise OSError(errno.EEXIST, f"another job has written {checkpoint.name} meanwhile")
    partial.rename(checkpoint)
    _sync(checkpoint.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        os.fsync(descriptor)
    os.close(descriptor)


def remove_partials(folder: Path, up_to: int, spared: Path) -> None:
    """Removes what killed jobs have left of checkpoints up to that number."""
    for number, path in _named(folder, _PARTIAL):
        if number <= up_to and path != spared:
            shutil.rmtree(path, ignore_errors=True)


def prune(folder: Path, keep: int, damaged: Collection[int]) -> None:
    """Removes all that are older than the newest `keep` good ones. Links stay."""
    for number in numbers(folder):
        checkpoint = path_of(folder, number)
        try:
            seals = read_manifest(checkpoint)
            if keep:
                for name, seal in seals.items():
                    check(checkpoint / name, seal, thoroughly=False)
                keep -= number not in damaged
                continue
        except (Damaged, DplError):
            continue
        if not checkpoint.is_symlink():
            # The manifest last, so that after a kill it still says which files are dpl's.
            for name in (*seals, MANIFEST):
                (checkpoint / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it holds somebody else's file
                checkpoint.rmdir()
