"""dpl.save, dpl.load and dpl.state_dict, and the steps that they share with the Checkpointer."""

import errno
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from dpl import _torch, comparing
from dpl.comm import world
from dpl.comm.confirmation import confirm_transfers
from dpl.comm.engine.operation import Header
from dpl.comm.no_compile import no_compile
from dpl.train.checkpoint import comparison, disk, state
from dpl.train.checkpoint.file_store import fetch, writing
from dpl.train.checkpoint.restore import restore
from dpl.train.checkpoint.state import OWN_ENTRY, Snapshot, StateEntry
from dpl.train.checkpoint.stored import Checkpoint
from dpl.train.transfer.transfers import Transfers


@no_compile
def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Writes a checkpoint of the objects, and of every rank's random generators, as one file.

    Collective over the whole job, with the same names on all ranks. Only rank 0 touches the file,
    and replaces an earlier one atomically. Sharded models and optimizers, and pipelines, are saved
    whole. Models are checked for drift first. Whatever else differs between the ranks, or is
    `dpl.local`, is saved for each rank.

    Args:
        path: The file to write. Missing folders are created.
        **objects: What to save, under any name but `dpl`. An object with `state_dict()` is saved by
            that. Others must be plain values: tensors, numbers, strings, paths and `None`, or
            lists, tuples, dicts and `argparse.Namespace`s of them.

    Example:
        dpl.save("run.pt", model=model, optimizer=opt, loader=loader, step=100)
    """
    target = disk.path_from(path)
    check_names(objects)
    if comparing.recorder:  # a trial of dpl-run --compare must not replace a checkpoint
        return
    transfers = transfers_for("save", objects)
    snapshot, entries, _ = describe(transfers, objects)
    writing.write(transfers, target, snapshot, entries)


@no_compile
def state_dict(thing: Any) -> dict[str, Any] | None:
    """Gathers an object's whole state on rank 0, for a script that saves it by itself.

    Collective over the whole job, so call it outside `if dpl.rank() == 0:`. It is the state dict
    that the plain object would have in one process. Of what is `dpl.local`, it holds rank 0's.

    Args:
        thing: An optimizer with `shard=True`, a model under `fully_shard` or its optimizer, a
            `dpl.Pipeline` or its wrapped optimizer, or anything else with `state_dict()`.

    Returns:
        The state dict on rank 0, and None on the other ranks. Gathered tensors are on the CPU. As
        with `thing.state_dict()`, some may share the object's memory.

    Example:
        state = {"model": dpl.state_dict(model), "optimizer": dpl.state_dict(opt)}
        if dpl.rank() == 0:
            torch.save(state, "own.pt")
    """
    if not hasattr(thing, "state_dict"):
        raise TypeError(f"expected an object with state_dict(), not a {type(thing).__name__}")
    objects, transfers = {type(thing).__name__: thing}, transfers_for("state_dict")
    wholes = writing.whole_states(transfers, *_take_state(transfers, objects, encodes=False))
    confirm_transfers()
    return None if transfers.rank else wholes[type(thing).__name__]


@no_compile
def load(
    path: str | os.PathLike[str], *, missing_ok: bool = False, **objects: Any
) -> dict[str, Any]:
    """Restores objects, and the random generators, from a checkpoint of `dpl.save`.

    Collective over the whole job, with the same names on all ranks. Only rank 0 needs to see the
    file, and it sends each rank just what that rank keeps. The world size and the sharding may
    differ from those of the job that saved it. If an object does not fit, none is changed.

    Args:
        path: The file to read. It may also be a Checkpointer's folder, or one checkpoint in that.
        missing_ok: If the file does not exist, restores nothing and returns `{}`, rather than
            raise. A link to a file that does not exist still raises.
        **objects: What to restore in place, under the names given to `dpl.save`. Each needs
            `load_state_dict()`. One that is `None` is skipped.

    Returns:
        The checkpoint's plain values by name, with tensors on the CPU.

    Example:
        dpl.save("run.pt", model=model, step=100)
        assert dpl.load("run.pt", model=model) == {"step": 100}
    """
    source = disk.path_from(path)
    state.check_optimizers(objects)
    targets = {name: each for name, each in objects.items() if each is not None}
    for name, target in targets.items():
        if not callable(getattr(target, "load_state_dict", None)):
            raise TypeError(
                f"cannot restore {name!r} in place: a {type(target).__name__} has no "
                "load_state_dict(). Leave it out, and take it from the dict that load() returns"
            )
    transfers = transfers_for("load", targets)
    opened: AbstractContextManager[Checkpoint | None]
    if transfers.on_first(source.is_dir):
        from dpl.train.checkpoint.folder_store import finding

        targets = below_compiler(targets)
        opened = finding.newest(transfers, source, targets)
    else:
        opened = fetch.opened(transfers, source, targets, missing_ok)
    with opened as checkpoint:
        if checkpoint is None and not missing_ok:
            raise FileNotFoundError(errno.ENOENT, "this folder holds no checkpoint", str(source))
        return {} if checkpoint is None else restore(transfers, checkpoint, targets)


def transfers_for(call: str, names: Iterable[str] = (), **settings: Any) -> Transfers:
    """The ranks must agree on the names and the settings."""
    details = {"names": listed} if (listed := tuple(sorted(names))) else {}
    header = Header(world.USER, call, tuple((details | settings).items()))
    return Transfers(world.scheduler_of(None), header)


def check_names(things: Mapping[str, Any]) -> None:
    if OWN_ENTRY in things:
        raise ValueError(f"the name {OWN_ENTRY!r} is taken by the checkpoint's own entry")
    state.check_optimizers(things)


def below_compiler(objects: Mapping[str, Any]) -> dict[str, Any]:
    """A folder's keys are those of the plain model, whether or not it is compiled."""
    return {
        name: _torch.below_compiler(each) if isinstance(each, nn.Module) else each
        for name, each in objects.items()
    }


def describe(
    transfers: Transfers, things: Mapping[str, Any]
) -> tuple[Snapshot, list[StateEntry], comparison.Findings]:
    """Collective: takes the state that is to be saved, and settles what is each rank's own."""
    snapshot, entries = _take_state(transfers, things)
    findings = comparison.compare(transfers, snapshot, entries)
    comparison.refuse_drift(transfers, snapshot, findings)
    return snapshot, findings.applied_to(entries, transfers.rank), findings


def _take_state(
    transfers: Transfers, things: Mapping[str, Any], encodes: bool = True
) -> tuple[Snapshot, list[StateEntry]]:
    transfers.compare(None)  # so that a call on some ranks alone is reported under its own name
    comparison.verify_replicas(things)
    with transfers.together():
        snapshot = Snapshot(things, encodes=encodes)
    with transfers.together():
        return snapshot, snapshot.entries()
