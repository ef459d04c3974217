"""Picks out what is a rank's own in an object's state, and puts it back into rank 0's state.

docs/reference/checkpoint-formats.md states the format of such a *part*.
"""

import copy
from collections.abc import Sequence
from itertools import chain, count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dpl.train.checkpoint import nested
from dpl.train.checkpoint.state import Snapshot, StateEntry, label_of
from dpl.train.dtensors import is_dtensor
from dpl.train.replicas.copying import PER_PARAMETER, parameters_of
from dpl.train.seams import hooks_of

Part = dict[str, Any]


def detached(value: Any) -> Any:
    """A model's state dict holds plain tensors in the place of its parameters."""
    return value.detach() if isinstance(value, Tensor) else value


def part_of(snapshot: Snapshot, name: str, own: Sequence[StateEntry]) -> Part:
    if any(is_dtensor(leaf) for entry in own for _, leaf in nested.leaves(entry.value)):
        raise ValueError(
            f"cannot save {name!r}: what is dpl.local, or differs between the ranks, must not hold "
            "DTensors, which span ranks"
        )
    needed = [entry.place[-1] for entry in own if entry.needs_same_ranks]
    if name in snapshot.models:
        entries = {each.place[1]: detached(each.value) for each in own}
        return {"entries": entries, "needs_same_ranks": needed}
    if len(own[0].place) == 1:
        return {"whole": own[0].value, "needs_same_ranks": needed}
    return _part_of_optimizer(snapshot, name, own)


def _part_of_optimizer(snapshot: Snapshot, name: str, own: Sequence[StateEntry]) -> Part:
    optimizer: Optimizer = snapshot.objects[name]
    if hooks_of(optimizer).select is not None or any(len(each.place) > 3 for each in own):
        raise ValueError(
            f"cannot save {name!r}: in one file, an optimizer that spans ranks cannot keep this "
            "for each rank. Give such parameters an optimizer of their own, and declare that "
            "dpl.local() too"
        )
    names = snapshot.parameter_names(optimizer)
    numbers = {names[id(p)]: number for number, p in enumerate(parameters_of(optimizer))}
    states = (each for each in own if each.place[1] == "state")
    part = {each.place[1]: each.value for each in own if each.place[1] != "state"}
    part["state"] = {numbers.get(each.place[2], each.place[2]): each.value for each in states}
    if groups := part.get("param_groups"):
        counter = count()
        part["param_groups"] = [
            group
            | {key: live[key] for key in PER_PARAMETER if key in live}
            | {"params": [next(counter) for _ in group["params"]]}
            for group, live in zip(groups, optimizer.param_groups, strict=True)
        ]
    return part


def state_for(first: Any, of_first: Part | None, own: Part | None) -> Any:
    """Builds a rank's state from `first`, which is rank 0's, and from the two ranks' parts."""
    of_first, own = of_first or {}, own or {}
    kinds = {*of_first, *own}
    if not kinds or "whole" in kinds:
        return own.get("whole", first)
    if "entries" not in kinds:
        return _optimizer_state(first, of_first, own)
    state = copy.copy(first)  # keeps a state dict's metadata
    for key in of_first.get("entries", ()):
        if key not in own.get("entries", ()):
            state.pop(key, None)
    state.update(own.get("entries", {}))
    return state


def _optimizer_state(first: Part, of_first: Part, own: Part) -> Part:
    """Numbers the shared parameters anew, since ranks may have different numbers of local ones."""
    local_on_first, local = of_first.get("state", {}), own.get("state", {})
    shared = [n for n in _numbers(first["param_groups"]) if n not in local_on_first]
    groups = own.get("param_groups") or first["param_groups"]
    if "param_groups" in of_first and "param_groups" not in own:  # this rank has no local ones
        renumbered = {old: new for new, old in enumerate(shared)}
        groups = [
            group | {"params": [renumbered[n] for n in group["params"] if n in renumbered]}
            for group in groups
        ]
    places = dict(zip(shared, (n for n in _numbers(groups) if n not in local), strict=True))
    state = {places.get(n, n): s for n, s in first["state"].items() if n not in local_on_first}
    state |= {n: each for n, each in local.items() if each != {}}
    return first | own | {"state": state, "param_groups": groups}


def _numbers(groups: Sequence[Part]) -> list[int]:
    return list(chain.from_iterable(group["params"] for group in groups))


def first_that_needs_same_ranks(name: str, parts: Sequence[Part | None]) -> str | None:
    for part in filter(None, parts):
        if needed := part.get("needs_same_ranks", [name]):
            return label_of((name, needed[0]) if "entries" in part else (name,))
    return None
