"""Restores the objects from an open checkpoint. A rank reads only what it keeps, in place."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import world
from dpl.errors import DplError
from dpl.messages.arrays import CPU
from dpl.train.checkpointer import chunks, frozen, optimizers, snapshot, trees
from dpl.train.checkpointer.chunks import Chunked
from dpl.train.checkpointer.division import OWN_ENTRY, own_place
from dpl.train.checkpointer.optimizers import PER_PARAMETER
from dpl.train.checkpointer.snapshot import LATER_STAGES, Snapshot
from dpl.train.checkpointer.storage import Archive, Stored
from dpl.train.checkpointer.trees import Place
from dpl.train.replicas import buffers
from dpl.train.replicas.copying import parameters_of
from dpl.train.replicas.inventory import Inventory
from dpl.train.replicas.local import is_local
from dpl.train.seams import SplitModel

Node = Any  # a part of `Archive.tree`
Allocate = Callable[[Place, Stored], Tensor | None]  # None leaves it to the reader


def _stored_in(node: Node, place: Place = ()) -> Iterator[tuple[Place, Stored]]:
    if isinstance(node, Stored):
        yield place, node
    else:
        for key, each in node.items():
            yield from _stored_in(each, (*place, key))


def _built(node: Node, values: Mapping[str, Any]) -> Any:
    if isinstance(node, Stored):
        return values[node.key]
    if node and all(isinstance(key, int) for key in node):
        return [_built(node[index], values) for index in range(len(node))]
    return {key: _built(each, values) for key, each in node.items()}


class Restorer:
    def __init__(self, path: Path, archive: Archive, now: Snapshot, rank: int) -> None:
        self._path, self._archive, self._now, self._rank = path, archive, now, rank
        self._shared = {key: node for key, node in archive.tree.items() if key != OWN_ENTRY}
        record = archive.tree[OWN_ENTRY]
        self._by_rank = {int(key): node for key, node in record["ranks"].items()}
        self._own = self._by_rank.get(rank, {})
        self._on_gpu: set[str] = set()  # the keys of tensors that were saved from a GPU
        for prefix, node in ((), record), (own_place(rank), self._own.get(OWN_ENTRY, {})):
            self._on_gpu |= {trees.key_of((*prefix, k)) for k in self._read(node.get("on_gpu", {}))}
        self.saved_size, self._saved_objects = self._read(record["job"])
        listed = self._read(record.get("frozen", {})).values()
        self._frozen: dict[Place, int] = dict(pair for each in listed for pair in each)

    def _read(self, node: Node, allocate: Allocate = lambda *_: None, on_cpu: bool = False) -> Any:
        """What `allocate` does not place comes to this rank's device, if it was on a GPU."""
        found, gpu = list(_stored_in(node)), CPU if on_cpu else world.device()

        def room_for(place: Place, stored: Stored) -> Tensor:
            if (tensor := allocate(place, stored)) is not None:
                return tensor
            device = gpu if stored.key in self._on_gpu else CPU
            return torch.empty(stored.shape or (), dtype=stored.dtype, device=device)

        tensors = {s.key: room_for(place, s) for place, s in found if s.shape is not None}
        # A placeholder has one element for all.
        wanted = {key: chunks.of(t) for key, t in tensors.items() if not _is_placeholder(t)}
        others = self._archive.read(wanted, [s.key for _, s in found if s.shape is None], gpu)
        return _built(node, tensors | others)

    def values(self) -> dict[str, Any]:
        names = [name for name in self._shared if name not in self._saved_objects]
        nodes = {name: self._own.get(name, self._shared[name]) for name in names}
        return {name: self._read(node, on_cpu=True) for name, node in nodes.items()}

    @property
    def saved_ranks(self) -> list[int]:
        return sorted(self._by_rank)

    def generators_of(self, rank: int) -> dict[str, Any]:
        return dict(self._read(self._by_rank[rank][OWN_ENTRY]["random"]))

    def first_other_frozen(self) -> str | None:
        """Names a parameter that was left out, and now has other values. Collective under FSDP."""
        differing = [
            f"{key} of {name!r}"
            for name in sorted(self._now.models)
            for key, value in self._now.states[name].items()
            if (name, key) in self._frozen and frozen.fingerprint(value) != self._frozen[name, key]
        ]
        return differing[0] if differing else None

    def plan(self) -> dict[str, Callable[[], None]]:
        """Raises if the objects do not fit. Returns what restores each, the models first."""
        steps: dict[str, Callable[[], None]] = {}
        for name in sorted(
            self._now.objects, key=lambda name: (name not in self._now.models, name)
        ):
            thing = self._now.objects[name]
            if name not in self._saved_objects:
                raise DplError(f"{self._path} has no {name!r}; it holds {[*self._saved_objects]}")
            if isinstance(thing, nn.Module):
                model = _torch.below_compiler(thing)
                steps[name] = partial(self._load_model, name, model, self._match_model(name, model))
            elif isinstance(thing, Optimizer):
                names = self._now.names_for(thing, self._rank)
                groups = self._match_groups(name, thing, names)
                steps[name] = partial(self._load_optimizer, name, thing, names, groups)
            else:
                steps[name] = partial(self._load_other, name, thing)
        return steps

    def _misfit(self, name: str, problem: str) -> DplError:
        return DplError(f"{name!r} does not fit {self._path}: {problem}")

    # Models.

    def _match_model(self, name: str, model: nn.Module) -> dict[str, Node]:
        state, shared = self._now.states[name], self._shared.get(name, {})
        saved = shared | self._own.get(name, {})
        for key, value in state.items():
            if key not in saved and (name, key) not in self._frozen:
                raise self._misfit(name, f"{key} was not saved")
            if isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value):
                shape = getattr(saved.get(key), "shape", None)
                if shape not in (None, tuple(value.shape)):
                    problem = f"{key} has the shape {tuple(value.shape)}, and was saved as {shape}"
                    raise self._misfit(name, problem)
        surplus = shared.keys() - state.keys()
        surplus -= {key for node in self._by_rank.values() for key in node.get(name, ())}
        if isinstance(model, SplitModel):
            stages = set(map(str, range(len(model.stage_group.ranks))))
            others = stages - {str(snapshot.stage_of(model, self._rank))}
            surplus = {key for key in surplus if key.partition(".")[0] not in others}
        if surplus:
            raise self._misfit(name, f"it has no place for {min(surplus)}")
        return {key: saved[key] for key in state if key in saved}

    def _load_model(self, name: str, model: nn.Module, saved: dict[str, Node]) -> None:
        state = snapshot.state_of_model(model)

        def allocate(place: Place, stored: Stored) -> Tensor | None:
            live = state[str(place[0])]
            fits = len(place) == 1 and chunks.can_chunk(live) and live.shape == stored.shape
            return live if fits and isinstance(live, nn.Parameter) else _like(live, stored)

        # The model's own method, for its hooks. Copying a tensor onto itself costs nothing.
        whole = OrderedDict(state | self._read(saved, allocate))
        vars(whole).update(getattr(state, "__dict__", {}))
        model.load_state_dict(whole)
        own = self._own.get(name, ())  # so that wrapping the model later overwrites none
        buffers.leave_to_ranks(b.module for b in Inventory(model).buffers if b.name in own)

    # Optimizers.

    def _stages_of(self, name: str) -> list[Node]:
        """Lists the nodes with parameter groups. Later ones have the last word."""
        shared, own = self._shared[name], self._own.get(name, {})
        nodes = [shared, *shared.get(LATER_STAGES, {}).values()]
        nodes += [own, *own.get(LATER_STAGES, {}).values()]
        return [node for node in nodes if "param_groups" in node]

    def _match_groups(
        self, name: str, optimizer: Optimizer, names: Mapping[int, str]
    ) -> list[optimizers.Group]:
        stages = [self._read(node["param_groups"]) for node in self._stages_of(name)]
        saved = {member: group for each in stages for group in each for member in group["params"]}
        matched = []
        for group in optimizer.param_groups:
            members = [names[id(p)] for p in group["params"] if not is_local(p)]
            if unknown := [member for member in members if member not in saved]:
                raise self._misfit(name, f"the saved one did not train {unknown[0]}")
            members += [names[id(p)] for p in group["params"] if names[id(p)] in saved]
            options = [optimizers.options_of(saved[member]) for member in members]
            for member, each in zip(members, options, strict=True):
                if saved[member] is not saved[members[0]] and repr(each) != repr(options[0]):
                    problem = f"{members[0]} and {member} were saved in different parameter groups"
                    raise self._misfit(name, problem)
            matched.append(options[0] if options else optimizers.options_of(group))
        if snapshot.pipeline_of(optimizer) is None:
            own = (node.get(name, {}).get("state", ()) for node in self._by_rank.values())
            surplus = saved.keys() & self._shared[name].get("state", {}).keys()
            if surplus := surplus.difference(names.values(), *own):
                raise self._misfit(name, f"the saved one also trained {min(surplus)}")
        return matched

    def _load_optimizer(
        self, name: str, optimizer: Optimizer, names: Mapping[int, str], options: list[Any]
    ) -> None:
        parameters = {names[id(p)]: p for p in parameters_of(optimizer)}
        stages = self._stages_of(name)
        groups = [self._read(node["param_groups"]) for node in stages]
        elsewhere = {n for each in groups for g in each for n in g["params"]} - parameters.keys()
        saved = self._shared[name].get("state", {}) | self._own.get(name, {}).get("state", {})
        saved |= dict(_of_first_copies(optimizer, names, saved))
        saved = {key: node for key, node in saved.items() if key not in elsewhere}
        is_sharded = optimizers.shards_of(optimizer) is not None
        put_off: dict[Place, Stored] = {}

        def allocate(place: Place, stored: Stored) -> Tensor | None:
            parameter = parameters.get(str(place[0]))
            if parameter is None:
                return None
            if not stored.shape:  # such as a step count, which the optimizer moves if it must
                return torch.empty((), dtype=stored.dtype, device=CPU)
            is_per_element = len(place) == 2 and stored.shape == parameter.shape
            if not (is_sharded and is_per_element and parameter.numel() > 1):
                return _like(parameter, stored)
            put_off[place] = stored
            return parameter.new_zeros((), dtype=stored.dtype).expand(parameter.shape)

        optimizer.state.clear()  # or the rank would hold the state twice
        numbers = {key: number for number, key in enumerate(parameters)}
        found = self._read(saved, allocate).items()
        states = {numbers.get(k, k): each for k, each in found if k not in numbers or each}
        packed = [
            {key: _moved_to(group.get(key), value) for key, value in each.items()}
            | {key: group[key] for key in PER_PARAMETER if key in group}
            | {"params": [numbers[names[id(p)]] for p in group["params"]]}
            for each, group in zip(options, optimizer.param_groups, strict=True)
        ]
        own_format = ("state", "param_groups", LATER_STAGES)
        rest = self._read({key: each for key, each in stages[-1].items() if key not in own_format})
        optimizer.load_state_dict(rest | {"state": states, "param_groups": packed})
        if shards := optimizers.shards_of(optimizer):  # it has cut the placeholders down by now
            wanted: dict[str, Chunked] = {}
            slices = optimizers.own_slices(shards, names)
            for (member, key), stored in put_off.items():
                state = shards.states.get(parameter := parameters[str(member)], {})
                if key in state:
                    state[str(key)] = torch.empty_like(parameter, dtype=state[str(key)].dtype)
                    wanted[stored.key] = chunks.of(state[str(key)])
                elif (member, key) in slices:
                    wanted[stored.key] = slices[str(member), str(key)]
            self._archive.read(wanted)

    def _load_other(self, name: str, thing: Any) -> None:
        live = dict(trees.leaves(self._now.states[name], ()))
        node = self._own.get(name, self._shared[name])
        thing.load_state_dict(self._read(node, lambda place, each: _like(live.get(place), each)))


def _of_first_copies(
    optimizer: Optimizer, names: Mapping[int, str], saved: Mapping[str, Node]
) -> Iterator[tuple[str, Node]]:
    """Gives each tied weight the state of its first copy, as stages may have rounded theirs apart.

    A job whose stages round alike does not copy these weights after a step, so they would drift.
    """
    pipeline = snapshot.pipeline_of(optimizer)
    for parameter, tie in pipeline._tied() if pipeline is not None else ():
        own = names.get(id(parameter), "")
        if own in saved:
            prefix = min((own.removesuffix(each) for each in tie), key=len)  # of the whole model
            yield own, saved[next((prefix + each for each in tie if prefix + each in saved), own)]


def _moved_to(live: Any, saved: Any) -> Any:
    return (
        saved.to(live.device) if isinstance(live, Tensor) and isinstance(saved, Tensor) else saved
    )


def _like(live: Any, stored: Stored) -> Tensor | None:
    """Allocates on the same device, and if the shape is the same, in the same layout."""
    if not (isinstance(live, Tensor) and chunks.can_chunk(live)):
        return None
    if live.shape == stored.shape:
        return torch.empty_like(live, dtype=stored.dtype)
    whole = torch.empty(stored.shape or (), dtype=stored.dtype, device=live.device)
    if not isinstance(live, DTensor):
        return whole
    return DTensor.from_local(whole, live.device_mesh, [Replicate()] * live.device_mesh.ndim)


def _is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())
