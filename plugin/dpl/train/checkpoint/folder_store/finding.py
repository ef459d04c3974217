"""Finds the newest whole checkpoint of a folder, and keeps it from being removed while it loads."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from dpl.comm.warn import refuse, warn
from dpl.errors import DplError
from dpl.train.checkpoint import disk
from dpl.train.checkpoint.folder_store import folder
from dpl.train.checkpoint.folder_store.folder import MANIFEST, METADATA, UNREADABLE, Damaged
from dpl.train.checkpoint.folder_store.index import Index
from dpl.train.checkpoint.folder_store.reading import FolderCheckpoint
from dpl.train.transfer.transfers import Transfers


@contextmanager
def newest(
    transfers: Transfers, path: Path, targets: Mapping[str, Any]
) -> Iterator[FolderCheckpoint | None]:
    """Collective: yields None only if the folder has no checkpoint at all."""

    def listing() -> list[str]:
        return transfers.on_first(lambda: list(map(str, folder.checkpoints(path))))

    listed, passed_over = listing(), list[str]()
    while len(passed_over) < len(listed):
        checkpoint = Path(listed[len(passed_over)])
        with ExitStack() as held:
            found = _opened(transfers, checkpoint, held)
            if isinstance(found, Index):
                _mark(transfers, checkpoint, is_readable=True)
                _warn(transfers, path, found, passed_over)
                loaded = FolderCheckpoint(found, targets)
                loaded.refuse_other_frozen(transfers)
                yield loaded
                return
        if (now := listing())[:1] != listed[:1]:  # so the job that saves may have removed it
            listed, passed_over = now, []
            continue
        _mark(transfers, checkpoint, is_readable=False)
        passed_over.append(f"{checkpoint.name}, as {found}")
    if passed_over:
        raise DplError(
            f"{path} has checkpoints, but none can be loaded: not {'; nor '.join(passed_over)}. "
            "Repair one, or move them away to train from the start"
        )
    yield None


def _opened(transfers: Transfers, checkpoint: Path, held: ExitStack) -> Index | Exception:
    """Collective: returns the index, or why there is none. The ranks share the checking."""

    def hold() -> None:
        # If it is gone, or being removed, the checks will say that a file is missing.
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            file = held.enter_context((checkpoint / MANIFEST).open("rb"))
            disk.hold(file.fileno())

    transfers.on_first(hold)
    with transfers.together():
        found = _checked(checkpoint, transfers.rank, transfers.size)
    problem = transfers.first_given(None if isinstance(found, Index) else found)
    if isinstance(problem, DplError | OSError):
        raise problem
    return found if problem is None else problem


def _checked(checkpoint: Path, rank: int, size: int) -> Index | Exception:
    """Checks this rank's share of the files. An error is returned, for all ranks to see."""
    try:
        manifest = folder.read_manifest(checkpoint)
        own = sorted(manifest.files.keys() - {METADATA})[rank::size]
        for name in (METADATA, *own):
            folder.check(checkpoint / name, manifest.files[name], thoroughly=True)
        return Index(checkpoint, manifest, rank)
    except (Damaged, DplError, OSError) as error:
        return error


def _mark(transfers: Transfers, checkpoint: Path, is_readable: bool) -> None:
    """Tells `keep`, in this job and in later ones, of damage that only the checksums show."""
    if transfers.rank == 0 and (checkpoint / MANIFEST).exists() and not checkpoint.is_symlink():
        with suppress(OSError):  # the folder may be read-only
            (checkpoint / UNREADABLE).unlink() if is_readable else (checkpoint / UNREADABLE).touch()


def _warn(transfers: Transfers, path: Path, found: Index, passed_over: list[str]) -> None:
    def newest_finite() -> str | None:
        return next((str(each) for each, manifest in folder.usable(path) if manifest.finite), None)

    start, speaks = f"load() loads {found.path.name} in {path}", transfers.rank == 0
    if passed_over:
        warn(f"{start}. It passes over {'; and '.join(passed_over)}.", speaks)
    if not found.manifest.finite and (better := transfers.on_first(newest_finite)):
        refuse(
            f"the weights of {found.path.name} in {path} are not finite. Those of {better} are: "
            "move the newer checkpoints away to resume from there.",
            speaks,
        )
