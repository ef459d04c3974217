"""Keys an optimizer's state by its parameters' names, which hold in every layout."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.train.checkpointer import chunks
from dpl.train.checkpointer.chunks import Chunked
from dpl.train.replicas.copying import parameters_of
from dpl.train.sharding.shards import Shards
from dpl.train.sharding.slices import is_per_element
from dpl.train.sharding.state_view import StateView
from dpl.train.step import stepper_of

Group = dict[str, Any]
PER_PARAMETER = ("params", "param_names")


def options_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in PER_PARAMETER}


def names_of(
    optimizer: Optimizer, models: Mapping[str, tuple[nn.Module, Mapping[str, Any]]], stage: int
) -> dict[int, str]:
    """Names parameters by their ids. Each model comes with its state dict."""
    parameters = parameters_of(optimizer)
    wanted = set(map(id, parameters))

    def found_in(model: nn.Module, state: Mapping[str, Any]) -> dict[int, str]:
        named = [*state.items(), *_torch.below_compiler(model).named_parameters()]
        return {id(p): name for name, p in reversed(named) if id(p) in wanted}

    by_model = {label: found for label, each in models.items() if (found := found_in(*each))}
    if not by_model and (stepper := stepper_of(optimizer)):
        by_model = {"": found_in(stepper.replica.model, {})}
    names: dict[int, str] = {}
    for label, found in sorted(by_model.items(), reverse=True):
        names |= {key: f"{label}.{n}" if len(by_model) > 1 else n for key, n in found.items()}
    outside = [parameter for parameter in parameters if id(parameter) not in names]
    return names | {id(p): f"unnamed_{stage}_{number}" for number, p in enumerate(outside)}


def shards_of(optimizer: Optimizer) -> Shards | None:
    state: object = optimizer.state
    return state.shards if isinstance(state, StateView) else None


def named_state(
    optimizer: Optimizer, names: Mapping[int, str], options: Sequence[Group]
) -> dict[str, Any]:
    """Returns the state dict, with `options` in the groups. It lacks what `own_slices` has."""
    listed = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
    if shards := shards_of(optimizer):
        if type(optimizer).state_dict is not Optimizer.state_dict:
            raise ValueError(
                f"a {type(optimizer).__name__} has a state_dict() of its own, which needs the "
                "whole state. With shard=, save it by dpl.save()"
            )
        held = shards.states.items()
        whole: dict[str, Any] = {"state": {k: s for k, s in held if not isinstance(k, Tensor)}}
        whole["state"] |= {names[id(key)]: state for key, state in held if id(key) in names}
        groups = [dict(each) for each in options]
    else:
        whole = optimizer.state_dict()
        packed = whole["param_groups"]
        numbered = {
            number: name
            for group, members in zip(packed, listed, strict=True)
            for number, name in zip(group["params"], members, strict=True)
        }
        whole["state"] = {numbered.get(key, key): state for key, state in whole["state"].items()}
        groups = [options_of(group) | own for group, own in zip(packed, options, strict=True)]
    return whole | {
        "state": {
            name: dict(s) if isinstance(s, dict) else s for name, s in whole["state"].items()
        },
        "param_groups": [g | {"params": each} for g, each in zip(groups, listed, strict=True)],
    }


def own_slices(shards: Shards, names: Mapping[int, str]) -> dict[tuple[str, str], Any]:
    """Returns this rank's part of the sliced state, in place, by parameter and key."""
    found: dict[tuple[str, str], Any] = {}
    parts: dict[tuple[str, str], list[chunks.Chunk]] = defaultdict(list)
    for each in (each for cohort in shards.cohorts for each in cohort.slices):
        states = each.state_by_piece(shards.states.get(each.proxy, {}))
        for (parameter, begin, end), state in zip(each.pieces, states, strict=True):
            for key, value in state.items() if id(parameter) in names else ():
                place = names[id(parameter)], key
                if is_per_element(value, end - begin):
                    parts[place] += chunks.of_range(parameter, begin, value)
                    found[place] = Chunked(tuple(parameter.shape), parts[place])
                elif begin == 0:  # all pieces have the same step count
                    found[place] = value
    return found
