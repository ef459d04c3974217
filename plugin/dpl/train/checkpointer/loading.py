"""Finds the newest whole checkpoint, and has all ranks restore it."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dpl.comm import world
from dpl.comm.warn import warn
from dpl.train.checkpoint import generators
from dpl.train.checkpoint.objects import warn_of_other_ranks
from dpl.train.checkpoint.transfer import Transfers
from dpl.train.checkpointer import folder
from dpl.train.checkpointer.folder import METADATA, Damaged
from dpl.train.checkpointer.restoring import Restorer
from dpl.train.checkpointer.snapshot import Snapshot
from dpl.train.checkpointer.storage import Archive


class Found(NamedTuple):
    number: int
    path: Path | None
    archive: Archive | None
    damaged: dict[int, str]  # why each newer one was passed over


def find_newest(transfers: Transfers, path: Path) -> Found:
    """Collective. The ranks share the reading of the files."""
    archives: dict[int, Archive] = {}
    damaged: dict[int, str] = {}

    def look_at(number: int) -> str | None:
        checkpoint = folder.path_of(path, number)
        try:
            seals = folder.read_manifest(checkpoint)
            own = {METADATA, *sorted(seals.keys() - {METADATA})[world.rank() :: world.size()]}
            for name in sorted(own):
                folder.check(checkpoint / name, seals[name], thoroughly=True)
            archives[number] = Archive(checkpoint, seals)
        except Damaged as error:
            return str(error)
        return None

    for number in transfers.on_first(partial(folder.numbers, path)):
        if not (problem := next(filter(None, transfers.on_all(partial(look_at, number))), "")):
            return Found(number, folder.path_of(path, number), archives[number], damaged)
        damaged[number] = problem
    return Found(0, None, None, damaged)


def tell_of_damage(path: Path, found: Found) -> None:
    if found.damaged:
        listed = (f"{folder.path_of(path, n).name}, as {why}" for n, why in found.damaged.items())
        outcome = f"loads {found.path.name}" if found.path else "finds no whole checkpoint"
        message = f"load() {outcome} in {path}. It passes over {'; and '.join(listed)}."
        warn(message, speaks=world.rank() == 0)


def restore(
    transfers: Transfers, path: Path, archive: Archive, objects: Mapping[str, Any]
) -> dict[str, Any]:
    """Collective: returns the plain values. Nothing is changed unless all ranks' objects fit."""
    rank, size = world.rank(), world.size()
    now = Snapshot(objects, {}, lasting=False)
    restorer = Restorer(path, archive, now, rank)
    steps: dict[str, Callable[[], None]] = {}
    values: dict[str, Any] = {}
    transfers.on_all(lambda: steps.update(restorer.plan()))
    other_frozen = restorer.first_other_frozen()
    told = transfers.on_all(lambda: (other_frozen, now.first_own_state(), generators.digests()))
    frozen, own, digests = zip(*told, strict=True)
    if name := next(filter(None, frozen), None):
        warn(
            f"{path} leaves out the frozen parameter {name}, which had other values then. Build "
            "the model from the same weights as the job that saved it.",
            speaks=rank == 0,
        )
    if (name := next(filter(None, own), None)) and restorer.saved_size != size:
        warn_of_other_ranks(path, name, restorer.saved_size)

    def restore_all() -> None:
        for name, step in steps.items():
            try:
                step()
            except Exception as error:
                error.add_note(f"This happened while restoring {name!r} from {path}.")
                raise
        values.update(restorer.values())
        if rank in restorer.saved_ranks:
            return generators.restore(restorer.generators_of(rank))
        # A rank without a state of its own follows another where the script seeds the two alike.
        first = restorer.saved_ranks[0]
        theirs = digests[first if first < size else rank - 1]
        generators.restore(restorer.generators_of(first), only_if_now=theirs)

    transfers.on_all(restore_all)
    return values
