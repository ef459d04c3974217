"""Saves and loads checkpoints. Only rank 0 touches the file, and all ranks learn the outcome.

An object whose state is spread over the ranks gathers and loads it by its `seams.StateHooks`.
"""

import copy
import io
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from dpl.comm import builders, world
from dpl.comm.engine.operation import Header
from dpl.comm.warn import warn
from dpl.errors import DplError
from dpl.train import random_states
from dpl.train.checkpoint import file_format, model_check, per_rank
from dpl.train.checkpoint.file_format import OWN_ENTRY
from dpl.train.dtensors import is_dtensor
from dpl.train.fsdp.model import sharded_modules
from dpl.train.replicas import copying
from dpl.train.replicas.local import is_local
from dpl.train.seams import SplitModel, hooks_of


def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Writes a checkpoint of rank 0's objects and of every rank's random generators.

    Collective over the whole job, with the same names on all ranks. Only rank 0 touches the file,
    and replaces an earlier one atomically. A sharded optimizer and a pipeline are saved whole,
    and what is `dpl.local` is saved for each rank. Models are checked for drift first.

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
    _check_optimizers(objects)
    _refuse_dtensors(objects)
    header = _header("save", objects)
    scheduler = world.scheduler_of(None)
    own_parts = {name: part for name in objects if (part := per_rank.part_of(objects[name]))}
    _check_parts(objects, own_parts)
    gathered = builders.gather_objects(scheduler, header, (_generators(), bool(own_parts)))
    generators, has_parts = zip(*gathered, strict=True)
    ordered = [(name, objects[name]) for name in sorted(objects)]  # alike on all ranks
    for _, each in ordered:
        if verify := hooks_of(each).verify:
            verify()
    model_check.compare_models(header, objects)
    parts = _gather_parts(header, own_parts, has_parts)
    states: dict[str, Any] = {
        name: gather() for name, each in ordered if (gather := hooks_of(each).gather)
    }

    def write() -> None:
        for name, each in ordered:
            if name not in states and hasattr(each, "state_dict"):
                states[name] = each.state_dict()
        # Version 1 wherever that will do, so that earlier releases read it too.
        own = {"version": 1, "objects": sorted(states), "random": list(generators)}
        if parts:
            own |= {"version": 2, "local": _without_numpy(parts)}
        file_format.write(target, {OWN_ENTRY: own, **_without_numpy(objects | states)})

    _on_rank_0(header, write)


def load(
    path: str | os.PathLike[str], *, missing_ok: bool = False, **objects: Any
) -> dict[str, Any]:
    """Restores objects, and the random generators, from a checkpoint of `dpl.save`.

    Collective over the whole job, with the same names on all ranks. Only rank 0 needs to see the
    file. The world size may differ from that of the job that saved it.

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
    source, scheduler = Path(path), world.scheduler_of(None)
    _check_optimizers(objects)
    _refuse_dtensors(objects)
    restorers = {
        name: _restorer(name, objects[name])
        for name in sorted(objects)
        if objects[name] is not None
    }
    data = io.BytesIO()

    def read() -> tuple[int, dict[str, Any]] | None:
        try:
            with source.open("rb") as file:
                file_format.check(source, file)
                file.seek(0)
                shutil.copyfileobj(file, data)
        except FileNotFoundError:
            if missing_ok:
                return None
            raise
        return data.tell(), _generators()

    if (found := _on_rank_0(_header("load", restorers), read)) is None:
        return {}
    length, generators_of_rank_0 = found
    if scheduler.rank:
        data.seek(length - 1)
        data.write(b"\0")
    everything = torch.frombuffer(data.getbuffer(), dtype=torch.uint8)
    scheduler.run(builders.broadcast(scheduler, world.USER, everything, 0))
    contents = file_format.parse(source, data)

    own = contents.pop(OWN_ENTRY)
    if missing := [name for name in restorers if name not in contents]:
        raise DplError(f"{source} has no entry {missing[0]!r}; it holds {sorted(contents)}")
    _take_own_parts(source, contents, own, objects)
    for name, restore in restorers.items():
        try:
            restore(contents.pop(name))
        except Exception as error:
            error.add_note(f"This happened while restoring {name!r} from {source}.")
            raise
    _restore_generators(own["random"], generators_of_rank_0)
    return {name: value for name, value in contents.items() if name not in own["objects"]}


def _gather_parts(
    header: Header, own: dict[str, per_rank.Part], has_parts: Sequence[bool]
) -> dict[str, list[per_rank.Part | None]]:
    """Returns every rank's part of each object on rank 0. Other ranks hold one at a time."""
    scheduler = world.scheduler_of(None)
    parts: dict[str, list[per_rank.Part | None]] = {}
    for rank in compress(range(scheduler.size), has_parts):
        theirs = copying.copy_of(scheduler, header, own, rank)
        for name, part in theirs.items() if scheduler.rank == 0 else ():
            parts.setdefault(name, [None] * scheduler.size)[rank] = part
    return parts


def _take_own_parts(
    source: Path, contents: dict[str, Any], own: dict[str, Any], objects: dict[str, Any]
) -> None:
    saved, now = len(own["random"]), world.size()
    lost = None
    for name, parts in own.get("local", {}).items():
        if objects.get(name) is not None or name not in own["objects"]:
            contents[name] = per_rank.state_for(
                world.rank(), contents[name], parts, objects.get(name)
            )
            lost = lost or per_rank.first_that_needs_same_ranks(name, parts)
    if lost and saved != now:
        fate = (
            "The new ranks get rank 0's" if now > saved else "That of the other ranks is left out"
        )
        warn(
            f"{source} keeps {lost} for each of {saved} ranks, but this job has {now}. {fate}. "
            f"To resume exactly, start {saved} ranks.",
            speaks=world.rank() == 0,
        )


def _check_parts(objects: dict[str, Any], own_parts: dict[str, per_rank.Part]) -> None:
    for name, part in own_parts.items():
        if "state" in part and hooks_of(objects[name]).load is not None:
            raise ValueError(
                f"cannot save {name!r}: a pipeline's optimizer must not hold local parameters. "
                "Give those an optimizer of their own, and declare that dpl.local() too"
            )


def _check_optimizers(objects: dict[str, Any]) -> None:
    """Refuses a pipeline's unwrapped optimizer, of which only rank 0's stage would be saved."""
    models = [each for each in objects.values() if isinstance(each, SplitModel)]
    if any(len(model.stage_group.ranks) > 1 for model in models):
        for name, each in objects.items():
            is_plain = isinstance(each, torch.optim.Optimizer) and not hooks_of(each).is_optimizer
            if is_plain and not is_local(each):
                raise ValueError(
                    f"{name!r} holds the state of one stage only. For a pipeline's checkpoint, "
                    "wrap it first: dpl.DistributedOptimizer(optimizer, pipe)"
                )


def _refuse_dtensors(objects: dict[str, Any]) -> None:
    """One file would hold rank 0's shards alone."""
    for name, each in objects.items():
        if _holds_dtensors(each):
            raise ValueError(
                f"{name!r} holds DTensors, as under fully_shard, and each rank has other parts of "
                "them. Save and load it with torch.distributed.checkpoint"
            )


def _holds_dtensors(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return bool(sharded_modules(value)) or any(map(is_dtensor, value.parameters()))
    if isinstance(value, torch.optim.Optimizer):
        value = copying.parameters_of(value)
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_dtensors, value.values() if isinstance(value, dict) else value))
    return is_dtensor(value)


def _header(kind: str, names: Iterable[str]) -> Header:
    return Header(world.USER, kind, (("names", tuple(sorted(names))),))


def _restorer(name: str, target: Any) -> Callable[[Any], Any]:
    restore = hooks_of(target).load or getattr(target, "load_state_dict", None)
    if not callable(restore):
        raise TypeError(
            f"cannot restore {name!r} in place: a {type(target).__name__} has no "
            "load_state_dict(). Leave it out, and take it from the dict that load() returns"
        )
    return cast(Callable[[Any], Any], restore)


def _on_rank_0(header: Header, work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0, and gives every rank its result or its error."""
    scheduler = world.scheduler_of(None)
    result, failure = None, None
    if scheduler.rank == 0:
        try:
            result = work()
        except (OSError, DplError) as error:
            failure = error
        except Exception as error:  # it may not survive pickling
            failure = DplError(f"dpl.{header.kind}() failed on rank 0: {error!r}", [0])
            failure.__cause__ = error
    result, failure = builders.gather_objects(
        scheduler, header, (result, failure), scheduler.rank == 0
    )[0]
    if failure is not None:
        raise failure
    return result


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


def _generators() -> dict[str, Any]:
    """Returns the states of this rank's random generators, as lists and numbers."""
    states = random_states.capture()
    if world.device().type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(world.device())
    return {name: _as_lists(state) for name, state in states.items()}


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | torch.Tensor) else state


def _restore_generators(saved: list[dict[str, Any]], now_on_rank_0: dict[str, Any]) -> None:
    now = _generators()
    if world.rank() < len(saved):
        wanted = saved[world.rank()]
    else:
        # A new rank follows rank 0 where the script has seeded the two alike.
        alike = [name for name in saved[0] if now.get(name) == now_on_rank_0.get(name)]
        wanted = {name: saved[0][name] for name in alike}
    states = now | wanted
    for name in {"torch", "cuda"} & set(states):
        states[name] = torch.tensor(states[name], dtype=torch.uint8, device="cpu")
    random_states.restore(states)
    if "cuda" in now:
        torch.cuda.set_rng_state(states["cuda"], world.device())
