"""Takes the objects' state, and says for each leaf of it which ranks hold the same."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.errors import name_ranks
from dpl.train.checkpoint import generators
from dpl.train.checkpointer import chunks, optimizers, trees
from dpl.train.checkpointer.division import OWN_ENTRY, Holding, Ranks, WrittenBy
from dpl.train.checkpointer.trees import Place
from dpl.train.dtensors import is_dtensor
from dpl.train.loader.data_loader import DataLoader
from dpl.train.replicas import buffers
from dpl.train.replicas.copying import parameters_of
from dpl.train.replicas.inventory import Inventory
from dpl.train.replicas.local import is_local
from dpl.train.seams import SplitModel
from dpl.train.step import Stepper, stepper_of

LATER_STAGES = "later_stages"  # of a pipeline, each with parameter groups of its own


class Need(NamedTuple):
    """State that is lost unless one rank of each set takes part."""

    what: str
    sets: tuple[Ranks, ...]


def state_of_model(model: nn.Module) -> dict[str, Any]:
    """Holds the parameters themselves, unless the model's own `state_dict` cannot give them."""
    model = _torch.below_compiler(model)
    can_keep = _takes_keep_vars(type(model).state_dict)
    return model.state_dict(keep_vars=True) if can_keep else model.state_dict()


@cache
def _takes_keep_vars(method: Callable[..., Any]) -> bool:
    arguments = inspect.signature(method).parameters.values()
    return any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in arguments)


def own_keys(model: nn.Module, state: Mapping[str, Any]) -> dict[str, bool]:
    """Finds the entries that are this rank's own, and says if another rank's could stand in."""
    inventory = Inventory(_torch.below_compiler(model))
    names = inventory.local_names
    left = [each for each in inventory.buffers if buffers.is_left_to_ranks(each.module)]
    return {each.name: each.is_norm_statistic for each in left if each.name in state} | {
        key: False for key in state if {"", key, key.rpartition(".")[0]} & names
    }


def steppers_of(objects: Mapping[str, Any]) -> dict[str, Stepper]:
    found = {n: stepper_of(each) for n, each in objects.items() if isinstance(each, Optimizer)}
    return {name: stepper for name, stepper in sorted(found.items()) if stepper}


def pipeline_of(optimizer: Optimizer) -> SplitModel | None:
    model = stepper.replica.model if (stepper := stepper_of(optimizer)) else None
    return model if isinstance(model, SplitModel) else None


def stage_of(pipeline: SplitModel | None, rank: int) -> int:
    return 0 if pipeline is None else pipeline.stage_group.ranks.index(rank)


class Snapshot:
    """If `lasting`, it has copied all but the parameters and the optimizers' state."""

    def __init__(
        self, objects: Mapping[str, Any], values: Mapping[str, Any], lasting: bool
    ) -> None:
        def keep(state: Any, name: str) -> Any:
            is_weight = isinstance(state, nn.Parameter) and name in self.models
            return trees.copied(state, name) if lasting and not is_weight else state

        self.objects = objects
        self.models = {n: each for n, each in objects.items() if isinstance(each, nn.Module)}
        self.local = {name for name, each in {**objects, **values}.items() if is_local(each)}
        self.generators = generators.capture()
        self.states: dict[str, Any] = {}
        for name, each in objects.items():
            if name in self.models:
                self.states[name] = {k: keep(v, name) for k, v in state_of_model(each).items()}
            elif isinstance(each, Optimizer):
                self.states[name] = keep(list(map(optimizers.options_of, each.param_groups)), name)
            else:
                self.states[name] = keep(each.state_dict(), name)
        self.states |= {name: keep(value, name) for name, value in values.items()}

    def names_for(self, optimizer: Optimizer, rank: int) -> dict[int, str]:
        models = {name: (model, self.states[name]) for name, model in self.models.items()}
        return optimizers.names_of(optimizer, models, stage_of(pipeline_of(optimizer), rank))

    def first_own_state(self) -> str | None:
        """Names something of this rank's own for which no other rank's could stand in."""
        for name, state in self.states.items():
            thing = self.objects.get(name)
            if name in self.local:
                return repr(name)
            if isinstance(thing, nn.Module):
                for key, is_replaceable in own_keys(thing, state).items():
                    if not is_replaceable:
                        return f"{key} of {name!r}"
            elif isinstance(thing, Optimizer) and any(map(is_local, parameters_of(thing))):
                return f"the state of a local parameter in {name!r}"
        return None


class Contents:
    """All that a rank could write of a snapshot, in the objects' own memory."""

    def __init__(self, snapshot: Snapshot, rank: int, size: int) -> None:
        self.entries: list[Holding] = []
        self.needs: list[Need] = []
        self._snapshot, self._rank, self._world = snapshot, rank, tuple(range(size))
        self._shard_holders: dict[Any, Ranks] = {}
        self._on_gpu: list[str] = []
        steppers = steppers_of(snapshot.objects).values()
        self._checked = {id(p) for stepper in steppers for p in stepper.replica.parameters}
        for name, state in snapshot.states.items():
            thing = snapshot.objects.get(name)
            if isinstance(thing, nn.Module):
                self._add_model(name, thing, state)
            elif isinstance(thing, Optimizer):
                self._add_optimizer(name, thing, state)
            else:
                has_streams = isinstance(thing, DataLoader) and "streams" in state
                self._add((name,), state, self._world, own=name in snapshot.local or has_streams)
        job = size, tuple(sorted(snapshot.objects))
        self._add((OWN_ENTRY, "job"), job, self._world)
        if self._on_gpu:  # torch's format keeps no devices
            self._add((OWN_ENTRY, "on_gpu"), tuple(self._on_gpu), self._world, own=True)
        random = tuple(snapshot.generators.items())  # one leaf
        self.entries.append(Holding((OWN_ENTRY, "random"), random, (), WrittenBy.EACH))

    def _add(
        self, place: Place, tree: Any, holders: Ranks, own: bool = False, checked: bool = False
    ) -> None:
        for where, value in trees.leaves(tree, place):
            if not chunks.can_chunk(value):
                if any(map(is_dtensor, _torch.tree_leaves(value))):
                    raise ValueError(
                        f"cannot save {trees.key_of(where)}: keep DTensors in lists, or in dicts "
                        "whose keys are strings"
                    )
                value = trees.copied(value, trees.key_of(where))
            if type(value) is Tensor and not (value.is_cpu or checked):
                self._on_gpu.append(trees.key_of(where))
            if is_dtensor(value):
                entry = Holding(where, value, self._holders_of(value, where), WrittenBy.ANY)
            elif own:
                entry = Holding(where, value, holders, WrittenBy.EACH)
            else:
                is_spread = checked and chunks.can_chunk(value)
                entry = Holding(
                    where, value, holders, WrittenBy.ANY if is_spread else WrittenBy.FIRST
                )
            self.entries.append(entry)

    def _holders_of(self, tensor: Any, place: Place) -> Ranks:
        """Returns the ranks that hold the same shard of a DTensor as this one."""
        layout = tensor.device_mesh, tuple(tensor.placements)
        if layout not in self._shard_holders:
            if any(each.is_partial() for each in tensor.placements):
                raise ValueError(f"cannot save {trees.key_of(place)}: its parts are not reduced")
            grid = tensor.device_mesh.mesh
            copies = [dim for dim, each in enumerate(tensor.placements) if each.is_replicate()]
            cut = [dim for dim in range(grid.ndim) if dim not in copies]
            by_shard = grid.permute(*cut, *copies)[None].flatten(0, len(cut))
            sets = tuple(tuple(sorted(each.flatten().tolist())) for each in by_shard)
            self._shard_holders[layout] = next(each for each in sets if self._rank in each)
            self.needs.append(Need(f"a shard of {place[0]!r}", sets))
        return self._shard_holders[layout]

    def _replicas(self, name: str, pipeline: SplitModel | None) -> Ranks:
        if pipeline is None:
            return self._world
        width = len(pipeline.data_group.ranks)  # a stage's replicas are neighbours
        stages = tuple(self._world[first : first + width] for first in self._world[::width])
        self.needs.append(Need(f"a stage of {name!r}", stages))
        return pipeline.data_group.ranks

    def _add_model(self, name: str, model: nn.Module, state: Mapping[str, Any]) -> None:
        inner = _torch.below_compiler(model)
        holders = self._replicas(name, inner if isinstance(inner, SplitModel) else None)
        own = own_keys(model, state)
        for key, value in state.items():
            if nn.parameter.is_lazy(value):
                raise ValueError(f"{key} of {name!r} is lazy; run one forward pass first")
            self._add((name, key), value, holders, key in own, id(value) in self._checked)

    def _add_optimizer(self, name: str, optimizer: Optimizer, options: list[Any]) -> None:
        stepper, pipeline = stepper_of(optimizer), pipeline_of(optimizer)
        holders = self._replicas(name, pipeline)
        if stepper and stepper.replica.optimized and stepper.ranks != holders:
            raise ValueError(
                f"{name!r} trains on {name_ranks(stepper.ranks)} alone, so the other "
                "ranks hold another model, and a Checkpointer keeps one"
            )
        names = self._snapshot.names_for(optimizer, self._rank)
        whole = optimizers.named_state(optimizer, names, options)
        is_own = name in self._snapshot.local
        local = [names[id(p)] for p in parameters_of(optimizer) if is_own or is_local(p)]
        shards = optimizers.shards_of(optimizer)
        owned = {names.get(id(p)) for p in shards.owners if shards.holds_whole(p)} if shards else ()
        # An empty state too, if it is this rank's own: or loading would give it another rank's.
        for key, state in ({key: {} for key in local} | whole.pop("state")).items():
            if not isinstance(key, str):
                raise ValueError(f"{name!r} has state under {key!r}, which is no parameter of it")
            if key in local or not isinstance(state, dict) or state:
                keepers = (self._rank,) if key in owned else holders
                is_checked = stepper is not None and shards is None
                self._add((name, "state", key), state, keepers, is_own or key in local, is_checked)
        if shards:
            self.needs.append(Need(f"a shard of {name!r}", tuple((each,) for each in holders)))
            for place, value in optimizers.own_slices(shards, names).items():
                self._add((name, "state", *place), value, (self._rank,))
        stage = stage_of(pipeline, self._rank)
        where = (name, LATER_STAGES, str(stage)) if stage else (name,)
        self._add(where, whole, holders, own=is_own or bool(local))


def tensors_by_reference(snapshot: Snapshot) -> Iterator[Tensor]:
    """Lists what a lasting snapshot has not copied, as the objects hold it now."""
    for name, thing in snapshot.objects.items():
        if isinstance(thing, nn.Module):
            yield from (v for v in snapshot.states[name].values() if isinstance(v, nn.Parameter))
        elif isinstance(thing, Optimizer):
            yield from parameters_of(thing)
            for state in list(thing.state.values()):
                values = list(state.values()) if isinstance(state, dict) else [state]
                yield from (value for value in values if isinstance(value, Tensor))
