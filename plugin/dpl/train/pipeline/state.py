"""Joins the stages' state for a checkpoint, and picks one stage's part out of it again.

The whole is what nn.Sequential(*stages) and an optimizer of that would give.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from dpl import _torch
from dpl.comm import builders, world
from dpl.comm.engine.operation import Header
from dpl.errors import DplError
from dpl.train.pipeline.tied_weights import Tie
from dpl.train.replicas.copying import options_of
from dpl.train.transfer.collect import collect
from dpl.train.transfer.transfers import Transfers

StateDict = dict[str, Any]
# One stage's parameter groups. Each parameter has a key, which is equal for tied ones.
Keys = list[list[str]]


def gather(stage_group: world.Group, own: Any) -> list[Any] | None:
    """Gathers every stage's value on rank 0's CPU, since the whole may not fit a GPU."""
    if stage_group.ranks[0] != 0:
        return None
    transfers = Transfers(world.scheduler_of(stage_group), Header("checkpoint", "save"))
    return [theirs for _, theirs in collect(transfers, own)] or None


def join_models(parts: Sequence[tuple[StateDict, StateDict]], ties: Sequence[Tie]) -> StateDict:
    """Joins the stages' state dicts, each of which comes with its metadata."""
    whole = OrderedDict(item for state, _ in parts for item in state.items())
    vars(whole)[_torch.STATE_DICT_METADATA] = OrderedDict(
        item for _, meta in parts for item in meta.items()
    )
    for tie in ties:
        if tie[0] in whole:
            whole.update({name: whole[tie[0]] for name in tie if name in whole})
    return whole


def part_of_model(
    whole: Mapping[str, Any], stage: int, stages: int, ties: Sequence[Tie]
) -> StateDict:
    """Picks one stage's entries, and those of no stage, so that loading reports them."""
    others = {str(number) for number in range(stages) if number != stage}
    part = OrderedDict(item for item in whole.items() if item[0].partition(".")[0] not in others)
    for tie in ties:  # the file may be of a model in which they were not tied
        if tie[0] in whole:
            part.update({name: whole[tie[0]] for name in tie if name in part})
    vars(part)[_torch.STATE_DICT_METADATA] = getattr(whole, _torch.STATE_DICT_METADATA, None)
    return part


def exchange_keys(stage_group: world.Group, own: Keys) -> list[Keys]:
    header = Header("checkpoint", "the optimizer's checkpoint")
    return builders.gather_values(world.scheduler_of(stage_group), header, own)


class Numbering:
    """Where each stage's groups and parameters stand in the optimizer of the whole model.

    If `alike`, group n of the whole holds group n of every stage. Otherwise the groups follow each
    other, stage by stage. A tied parameter stands where it first appears.
    """

    def __init__(self, keys: Sequence[Keys], alike: bool) -> None:
        self.places: list[list[int]] = []  # by stage and group: the group of the whole
        self.groups: list[list[str]] = []
        seen: set[str] = set()
        for groups in keys:
            first = 0 if alike else len(self.groups)
            self.places.append(list(range(first, first + len(groups))))
            for place, group in enumerate(groups, first):
                if place == len(self.groups):
                    self.groups.append([])
                self.groups[place] += [key for key in dict.fromkeys(group) if key not in seen]
                seen.update(group)
        self.numbers = {key: number for number, key in enumerate(chain(*self.groups))}


def join_optimizers(parts: Sequence[StateDict], keys: Sequence[Keys]) -> StateDict:
    options = [[options_of(group) for group in part["param_groups"]] for part in parts]
    numbering = Numbering(keys, alike=all(_equal(each, options[0]) for each in options))
    state: dict[int, Any] = {}
    names: dict[str, str] = {}
    shared_options: dict[int, StateDict] = {}
    for part, own_keys, places in zip(parts, keys, numbering.places, strict=True):
        for group, group_keys, place in zip(part["param_groups"], own_keys, places, strict=True):
            shared_options.setdefault(place, options_of(group))
            names = dict(zip(group_keys, group.get("param_names", ()), strict=False)) | names
            for key, number in zip(group_keys, group["params"], strict=True):
                if number in part["state"]:
                    state.setdefault(numbering.numbers[key], part["state"][number])
    groups = []
    for place, members in enumerate(numbering.groups):
        groups.append({**shared_options[place], "params": [numbering.numbers[k] for k in members]})
        if len(names) == len(numbering.numbers):
            groups[-1]["param_names"] = [names[key] for key in members]
    return {**parts[0], "state": dict(sorted(state.items())), "param_groups": groups}


def part_of_optimizer(whole: StateDict, keys: Sequence[Keys], stage: int) -> StateDict:
    saved = whole["param_groups"]
    numbering = Numbering(keys, alike=all(len(groups) == len(saved) for groups in keys))
    found, needed = [len(g["params"]) for g in saved], [len(g) for g in numbering.groups]
    if found != needed:
        raise DplError(
            f"the saved optimizer's groups hold {found} parameters, but those of the pipeline's "
            f"stages together hold {needed}"
        )
    saved_number = dict(zip(numbering.numbers, chain(*(g["params"] for g in saved)), strict=True))
    groups = [
        {**options_of(saved[place]), "params": [saved_number[key] for key in group]}
        for group, place in zip(keys[stage], numbering.places[stage], strict=True)
    ]
    own = {number for group in groups for number in group["params"]}
    state = {number: each for number, each in whole["state"].items() if number in own}
    return {**whole, "state": state, "param_groups": groups}


def _equal(one: Any, other: Any) -> bool:
    plain = [_torch.tree_map_only(Tensor, Tensor.tolist, each) for each in (one, other)]
    return bool(plain[0] == plain[1])
