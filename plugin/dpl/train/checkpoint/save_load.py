"""Saves and loads checkpoints. Only rank 0 touches the file, and all ranks learn the outcome.

An object whose state is spread over the ranks gathers and divides it by its `seams.StateHooks`.
"""

import copy
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.optim import Optimizer

from dpl import messages
from dpl.comm.confirmation import confirm_transfers
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train.checkpoint import (
    file_format,
    generators,
    model_check,
    nested,
    per_rank,
    restore,
    sharded_tensors,
)
from dpl.train.checkpoint.collect import collect
from dpl.train.checkpoint.fetch import Fetcher
from dpl.train.checkpoint.file_format import OWN_ENTRY
from dpl.train.checkpoint.objects import check_optimizers, header_of, warn_of_other_ranks
from dpl.train.checkpoint.reader import CheckpointFile
from dpl.train.checkpoint.stored import StoredTensor
from dpl.train.checkpoint.transfer import Transfers
from dpl.train.seams import hooks_of


@no_compile
def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Writes a checkpoint of rank 0's objects and of every rank's random generators.

    Collective over the whole job, with the same names on all ranks. Only rank 0 touches the file,
    and replaces an earlier one atomically. Sharded models and optimizers, and pipelines, are saved
    whole, and what is `dpl.local` is saved for each rank. Models are checked for drift first.

    Args:
        path: The file to write. Missing folders are created.
        **objects: What to save, under any name but `dpl`. An object with `state_dict()` is saved by
            that. Others must be plain values: tensors, numbers, strings and `None`, or lists,
            tuples and dicts of them.

    Example:
        dpl.save("run.pt", model=model, optimizer=opt, loader=loader, step=100)
    """
    target = Path(path)
    if OWN_ENTRY in objects:
        raise ValueError(f"the name {OWN_ENTRY!r} is taken by the checkpoint's own entry")
    check_optimizers(objects)
    transfers = Transfers.of_job(header := header_of("save", objects))
    own_parts = transfers.on_each(lambda: _own_parts(objects))
    names = sorted(objects)  # alike on all ranks
    for name in names:
        if verify := hooks_of(objects[name]).verify:
            verify()
    model_check.compare_models(header, objects)
    random, parts = [], dict[str, list[per_rank.Part | None]]()
    for rank, (states, theirs) in collect(transfers, (generators.capture(), own_parts)):
        random.append(states)
        for name, part in theirs.items():
            parts.setdefault(name, [None] * transfers.size)[rank] = part
    wholes = {name: _whole_state(transfers, name, objects[name]) for name in names}
    confirm_transfers()

    def write() -> None:
        stateful = [name for name in names if _has_state(objects[name])]
        own = {"version": file_format.VERSION, "objects": stateful, "random": random}
        own["local"] = _without_numpy(parts)
        file_format.write(target, {OWN_ENTRY: own, **_without_numpy(objects | wholes)})

    transfers.on_first(write)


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
    if not _has_state(thing):
        raise TypeError(f"expected an object with state_dict(), not a {type(thing).__name__}")
    name = type(thing).__name__
    transfers = Transfers.of_job(header_of("state_dict"))
    transfers.compare(None)  # so that a call on rank 0 alone is reported under its own name
    if verify := hooks_of(thing).verify:
        verify()
    whole: dict[str, Any] | None = _whole_state(transfers, name, thing)
    confirm_transfers()
    return whole


@no_compile
def load(
    path: str | os.PathLike[str], *, missing_ok: bool = False, **objects: Any
) -> dict[str, Any]:
    """Restores objects, and the random generators, from a checkpoint of `dpl.save`.

    Collective over the whole job, with the same names on all ranks. Only rank 0 needs to see the
    file, and it sends each rank just what that rank keeps. The world size and the sharding may
    differ from those of the job that saved it.

    Args:
        path: The file to read.
        missing_ok: If the file does not exist, restores nothing and returns `{}`, rather than
            raise.
        **objects: What to restore in place, under the names given to `dpl.save`. Each needs
            `load_state_dict()`. One that is `None` is skipped.

    Returns:
        The checkpoint's plain values by name, with tensors on the CPU.

    Example:
        dpl.save("run.pt", model=model, step=100)
        assert dpl.load("run.pt", model=model) == {"step": 100}
    """
    source = Path(path)
    check_optimizers(objects)
    targets = {name: objects[name] for name in sorted(objects) if objects[name] is not None}
    for name, target in targets.items():
        if not callable(getattr(target, "load_state_dict", None)):
            raise TypeError(
                f"cannot restore {name!r} in place: a {type(target).__name__} has no "
                "load_state_dict(). Leave it out, and take it from the dict that load() returns"
            )
    transfers = Transfers.of_job(header_of("load", targets))
    file: CheckpointFile | None = None
    for_each: list[bytes] = []

    def read() -> _Outline | None:
        nonlocal file, for_each
        try:
            file = CheckpointFile(source, cleanup.enter_context(source.open("rb", buffering=0)))
        except FileNotFoundError:
            if missing_ok:
                return None
            raise
        common, for_each = _outlines(source, file, targets, transfers.size)
        return common

    with ExitStack() as cleanup:
        if (outline := transfers.on_first(read)) is None:
            return {}
        random, parts = messages.loads(transfers.scatter(for_each))
        if outline.lost and outline.ranks != transfers.size:
            warn_of_other_ranks(source, outline.lost, outline.ranks)
        fetcher, values = Fetcher(transfers, file), {}
        for name, state in outline.states.items():
            if name in parts:
                state = per_rank.state_for(1, state, parts[name], targets.get(name))
            if name not in targets:
                values[name] = nested.map_leaves(lambda _, leaf: fetcher.whole(leaf), state)
                continue
            try:
                _restore(transfers, fetcher, name, targets[name], state)
            except Exception as error:
                error.add_note(f"This happened while restoring {name!r} from {source}.")
                raise
        fetcher.run()
    # A new rank follows rank 0 where the script has seeded the two alike.
    generators.restore(random, outline.generators if transfers.rank >= outline.ranks else None)
    return values


class _Outline(NamedTuple):
    """What all ranks are told of a file."""

    states: dict[str, Any]  # rank 0's, with a `StoredTensor` for each tensor
    ranks: int  # of the job that saved it
    lost: str | None  # something that needs as many
    generators: generators.Digests  # rank 0's, before the load


def _outlines(
    source: Path, file: CheckpointFile, targets: dict[str, Any], size: int
) -> tuple[_Outline, list[bytes]]:
    """Returns what is for all ranks, and each one's own generators and parts, packed."""
    contents = dict(file.contents)
    own = contents.pop(OWN_ENTRY)
    if missing := [name for name in targets if name not in contents]:
        raise DplError(f"{source} has no entry {missing[0]!r}; it holds {sorted(contents)}")
    values = [name for name in contents if name not in own["objects"] and name not in targets]
    states = {name: file.outline(name, contents[name]) for name in (*targets, *values)}
    local = {n: file.outline(n, parts) for n, parts in own.get("local", {}).items() if n in states}
    lost = (per_rank.first_that_needs_same_ranks(name, parts) for name, parts in local.items())
    saved = len(own["random"])
    # A rank's state needs rank 0's part, its own, and some part that shows of which kind they are.
    some = {name: next(filter(None, parts)) for name, parts in local.items()}
    for_each = [
        messages.dumps(
            (own["random"][rank], {n: [p[0], p[rank], some[n]] for n, p in local.items()})
        )
        for rank in (rank if rank < saved else 0 for rank in range(size))
    ]
    return _Outline(states, saved, next(filter(None, lost), None), generators.digests()), for_each


def _restore(transfers: Transfers, fetcher: Fetcher, name: str, target: Any, state: Any) -> None:
    def option_or_single_number(keys: nested.Keys, leaf: Any) -> Any:
        if keys[:1] == ("param_groups",):
            return fetcher.in_place_of(options.get(keys[1:]), leaf)
        is_single = isinstance(leaf, StoredTensor) and leaf.numel() == 1
        return fetcher.whole(leaf) if is_single else leaf

    if isinstance(target, Optimizer):  # first, since step counts decide how the state is cut
        options = dict(nested.leaves(target.param_groups))
        state = nested.map_leaves(option_or_single_number, state)
    fetcher.run()
    finish = transfers.on_each(partial(restore.prepare, name, target, state, fetcher))
    fetcher.run()
    transfers.on_each(finish)


def _has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") or hooks_of(thing).gather is not None


def _whole_state(transfers: Transfers, name: str, thing: Any) -> Any:
    """Collective: gives rank 0 the object's whole state dict, or the whole plain value."""
    gather = hooks_of(thing).gather
    gathered = gather() if gather else thing

    def state_of() -> Any:
        return thing.state_dict() if _has_state(thing) and not gather else gathered

    held: list[Any] = []
    transfers.on_first(lambda: held.append(state_of()))
    return sharded_tensors.joined(transfers, name, held[0] if held else None, state_of)


def _own_parts(objects: dict[str, Any]) -> dict[str, per_rank.Part]:
    parts = {name: part for name in objects if (part := per_rank.part_of(objects[name]))}
    for name, part in parts.items():
        if "state" in part and hooks_of(objects[name]).select is not None:
            raise ValueError(
                f"cannot save {name!r}: a pipeline's optimizer must not hold local parameters. "
                "Give those an optimizer of their own, and declare that dpl.local() too"
            )
        if sharded_tensors.found_in(part):
            raise ValueError(
                f"cannot save {name!r}: what is dpl.local must not hold DTensors, which span ranks"
            )
    return parts


def _without_numpy(value: Any) -> Any:
    """Turns NumPy's numbers into Python's, since weights_only would refuse to load them."""
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if isinstance(value, dict):
        plain = copy.copy(value)  # keeps its class, and a state dict's metadata
        plain.clear()
        for key, each in value.items():
            plain[_without_numpy(key)] = _without_numpy(each)
        return plain
    return value
