"""Keys an optimizer's state by its parameters' names, which hold in every layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.train.checkpoint import chunks
from dpl.train.replicas.copying import parameters_of
from dpl.train.seams import SplitModel, stepper_of
from dpl.train.sharding import whole_state
from dpl.train.sharding.shards import Shards
from dpl.train.sharding.slices import is_per_element
from dpl.train.sharding.state_view import StateView

Group = dict[str, Any]
LATER_STAGES = "later_stages"  # of a pipeline, each with parameter groups of its own


def identity_of(optimizer: Optimizer) -> dict[str, list[str]]:
    """Says what kind of optimizer it is, so that another kind can refuse its state."""
    classes = [each.__name__ for each in type(optimizer).__mro__ if each not in Optimizer.__mro__]
    return {"classes": classes, "options": sorted(getattr(optimizer, "defaults", ()))}


def has_torchs_form(state: Any) -> bool:
    if not (isinstance(state, dict) and isinstance(state.get("state"), dict)):
        return False
    groups = state.get("param_groups")
    return isinstance(groups, list) and all(isinstance(g, dict) and "params" in g for g in groups)


def numbered_parameters(optimizer: Optimizer, state: Any) -> dict[Any, Tensor] | None:
    """Finds the parameters by their numbers in a state dict. None if its groups are others."""
    if not has_torchs_form(state) or group_sizes(state["param_groups"]) != group_sizes(
        optimizer.param_groups
    ):
        return None
    numbers = (number for group in state["param_groups"] for number in group["params"])
    return dict(zip(numbers, parameters_of(optimizer), strict=True))


def group_sizes(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def pipeline_of(optimizer: Optimizer) -> SplitModel | None:
    model = stepper.replica.model if (stepper := stepper_of(optimizer)) else None
    return model if isinstance(model, SplitModel) else None


def stage_of(optimizer: Optimizer, rank: int) -> int:
    pipeline = pipeline_of(optimizer)
    return 0 if pipeline is None else pipeline.stage_group.ranks.index(rank)


def shards_of(optimizer: Optimizer) -> Shards | None:
    state: object = optimizer.state
    return state.shards if isinstance(state, StateView) else None


def names_of(
    optimizer: Optimizer, models: Mapping[str, tuple[nn.Module, Mapping[str, Any]]], rank: int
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
    stage = stage_of(optimizer, rank)
    return names | {id(p): f"unnamed_{stage}_{number}" for number, p in enumerate(outside)}


def own_slices(shards: Shards) -> Iterator[tuple[Tensor, str, Any]]:
    """Yields this rank's part of the sliced state, in place: a parameter, a key and a value."""
    parts: dict[tuple[Tensor, str], list[chunks.Chunk]] = defaultdict(list)
    for parameter, begin, end, state in whole_state.own_slices(shards):
        for key, value in state.items():
            if is_per_element(value, end - begin):
                parts[parameter, key] += chunks.of_range(parameter, begin, value)
            elif begin == 0:  # all pieces have the same step count
                yield parameter, key, value
    for (parameter, key), each in parts.items():
        yield parameter, key, chunks.Chunked(tuple(parameter.shape), each)
