"""Describes the objects' state as entries, each of which says what ranks hold it.

Both stores write from this description, and so do the survivors of a failure.
"""

import enum
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import world
from dpl.errors import name_ranks
from dpl.train.checkpoint import chunks, encoding, generators, optimizer_state
from dpl.train.checkpoint.chunks import Ranks
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.optimizer_state import LATER_STAGES, pipeline_of, shards_of
from dpl.train.dtensors import is_dtensor
from dpl.train.gradients import reducer
from dpl.train.loader.data_loader import DataLoader
from dpl.train.replicas.copying import options_of, parameters_of
from dpl.train.replicas.inventory import Inventory
from dpl.train.replicas.local import has_local_buffers, is_local
from dpl.train.seams import SplitModel, hooks_of, stepper_of
from dpl.train.step import Stepper

OWN_ENTRY = "dpl"  # the name under which a checkpoint describes itself


class EntryKind(enum.Enum):
    """Decides what happens to an entry that differs between the ranks."""

    PARAMETER = enum.auto()  # It must not differ.
    STATE = enum.auto()  # It is kept for each rank, and a resume needs every rank's.
    REPLACEABLE = enum.auto()  # It is kept for each rank, but another rank's can stand in.


class StateEntry(NamedTuple):
    """A tensor of a model, an optimizer's state for one parameter, or all of any other object."""

    place: Keys  # begins with the object's name, and is the same on all ranks and in all layouts
    value: Any  # may be nested, and may hold DTensors and `Chunked` tensors
    holders: Ranks  # the ranks that should hold the same
    kind: EntryKind = EntryKind.STATE
    is_own: bool = False  # so it is kept for each rank
    is_verified: bool = False  # by a wrapped optimizer's check for drift
    beside_shards: bool = False  # it is the state of a parameter that is a DTensor

    @property
    def needs_same_ranks(self) -> bool:
        return self.is_own and self.kind is not EntryKind.REPLACEABLE


def label_of(place: Keys) -> str:
    name, *inside = place
    return f"{'.'.join(map(str, inside))} of {name!r}" if inside else repr(name)


def state_of_model(model: nn.Module) -> dict[str, Any]:
    """Holds the parameters themselves, unless the model's own `state_dict` cannot give them."""
    can_keep = _takes_keep_vars(type(_torch.below_compiler(model)).state_dict)
    return model.state_dict(keep_vars=True) if can_keep else model.state_dict()


def state_if_any(thing: Any) -> Any:
    """Some objects have no state until they have loaded one."""
    with suppress(Exception):
        return state_of_model(thing) if isinstance(thing, nn.Module) else thing.state_dict()
    return None


@cache
def _takes_keep_vars(method: Callable[..., Any]) -> bool:
    arguments = inspect.signature(method).parameters.values()
    return any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in arguments)


def steppers_of(objects: Mapping[str, Any]) -> list[Stepper]:
    found = (stepper_of(each) for _, each in sorted(objects.items()) if isinstance(each, Optimizer))
    return [stepper for stepper in found if stepper]


def check_optimizers(objects: Mapping[str, Any]) -> None:
    """Refuses a pipeline's unwrapped optimizer, which does not know that it is one of several."""
    models = [each for each in objects.values() if isinstance(each, SplitModel)]
    if any(len(model.stage_group.ranks) > 1 for model in models):
        for name, each in objects.items():
            if isinstance(each, Optimizer) and not (hooks_of(each).stepper or is_local(each)):
                raise ValueError(
                    f"{name!r} holds the state of one stage only. For a pipeline's checkpoint, "
                    "wrap it first: dpl.DistributedOptimizer(optimizer, pipe)"
                )


class Snapshot:
    """This rank's state of some objects and plain values, in `trees` and as `entries()`.

    If `lasting`, it has copied all but the parameters and the optimizers' state. That is cheap
    enough for every step. Unless it `encodes`, the trees are what `state_dict()` has returned.
    """

    def __init__(
        self, things: Mapping[str, Any], lasting: bool = False, encodes: bool = True
    ) -> None:
        self.rank, self.size, self._encodes = world.rank(), world.size(), encodes
        self.objects = {name: each for name, each in things.items() if hasattr(each, "state_dict")}
        self.models = {n: each for n, each in things.items() if isinstance(each, nn.Module)}
        self.generators = generators.capture()
        self.trees: dict[str, Any] = {}
        self._local = {name for name, each in things.items() if is_local(each)}
        self._options: dict[str, list[optimizer_state.Group]] = {}  # by optimizer
        for name, thing in things.items():

            def copies(tensor: Tensor, is_model: bool = name in self.models) -> bool:
                return lasting and not (is_model and isinstance(tensor, nn.Parameter))

            if name in self.models:
                tree: Any = state_of_model(thing)
            elif _is_consolidated(thing):
                tree = None if self.rank else thing.state_dict()
            elif isinstance(thing, Optimizer):  # `entries()` reads its state
                options = list(map(options_of, thing.param_groups))
                self._options[name] = self._encoded(options, name, copies)
                continue
            else:
                tree = thing.state_dict() if name in self.objects else thing
            # None on a later rank means that the rank leaves this name to rank 0.
            if tree is not None or not self.rank:
                self.trees[name] = self._encoded(tree, name, copies)

    def _encoded(self, tree: Any, name: str, *copies: Callable[[Tensor], bool]) -> Any:
        return encoding.encoded(tree, name, *copies) if self._encodes else tree

    def entries(self) -> list[StateEntry]:
        """Lists all that this rank could write, in the objects' own memory."""
        found: list[StateEntry] = []
        for name, tree in list(self.trees.items()):
            if name in self.models:
                found += self._of_model(name, self.models[name], tree)
            elif name not in self._options:
                found.append(self._of_other(name, tree))
        for name in self._options:
            found += self._of_optimizer(name, self.objects[name])
        return found

    def parameter_names(self, optimizer: Optimizer) -> dict[int, str]:
        models = {name: (model, self.trees[name]) for name, model in self.models.items()}
        return optimizer_state.names_of(optimizer, models, self.rank)

    def holders_of(self, thing: Any) -> Ranks:
        """All ranks, or the replicas of this rank's stage of a pipeline."""
        model = pipeline_of(thing) if isinstance(thing, Optimizer) else thing
        if isinstance(model, nn.Module) and isinstance(
            inner := _torch.below_compiler(model), SplitModel
        ):
            return chunks.compact(inner.data_group.ranks)
        return range(self.size)

    def _of_other(self, name: str, tree: Any) -> StateEntry:
        thing = self.objects.get(name)
        # A rank without its stream's state reads the stream again, up to the position.
        has_stream = isinstance(thing, DataLoader) and "streams" in tree
        is_replaceable = name not in self._local and (thing is None or has_stream)
        kind = EntryKind.REPLACEABLE if is_replaceable else EntryKind.STATE
        return StateEntry((name,), tree, range(self.size), kind, has_stream or name in self._local)

    def _of_model(
        self, name: str, model: nn.Module, tree: Mapping[str, Any]
    ) -> Iterator[StateEntry]:
        holders, inventory = self.holders_of(model), Inventory(model)
        statistics = {each.name for each in inventory.buffers if each.is_norm_statistic}
        left = {each.name for each in inventory.buffers if has_local_buffers(each.module)}
        parameters = {id(each) for _, each in (*inventory.parameters, *inventory.sharded)}
        wrapped = reducer.latest_wrapped_with(parameters)
        trains_apart = wrapped is not None and wrapped.ranks != tuple(holders)
        steppers = [each for each in steppers_of(self.objects) if each.ranks == tuple(holders)]
        verified = {id(p) for stepper in steppers for p in stepper.replica.parameters}
        parameter_names = {key for key, _ in model.named_parameters(remove_duplicate=False)}
        for key, value in tree.items():
            if nn.parameter.is_lazy(value):
                raise ValueError(f"{key} of {name!r} is lazy; run one forward pass first")
            kind = EntryKind.REPLACEABLE if key in statistics else EntryKind.STATE
            if (id(value) in parameters or key in parameter_names) and not trains_apart:
                kind = EntryKind.PARAMETER
            declared = not inventory.local_names.isdisjoint(("", key, key.rpartition(".")[0]))
            is_own = declared or key in left
            yield StateEntry((name, key), value, holders, kind, is_own, id(value) in verified)

    def _of_optimizer(self, name: str, optimizer: Optimizer) -> Iterator[StateEntry]:
        stepper, shards = stepper_of(optimizer), shards_of(optimizer)
        holders = self.holders_of(optimizer)
        is_together = stepper is not None and stepper.ranks == tuple(holders)
        if stepper and shards and not is_together:
            raise ValueError(
                f"{name!r} is sharded over {name_ranks(stepper.ranks)} alone, so the other ranks "
                "train another model. Take each one's state with shard=False"
            )
        if shards:
            parameters: Any = {id(each): each for each in parameters_of(optimizer)}
            held = {id(k) if isinstance(k, Tensor) else k: s for k, s in shards.states.items()}
            states = {k: s for k, s in held.items() if k in parameters or isinstance(k, str)}
            tree = self._encoded({"state": states, "param_groups": self._options[name]}, name)
        else:
            tree = self.trees[name] = self._encoded(optimizer.state_dict(), name)
            if (parameters := optimizer_state.numbered_parameters(optimizer, tree)) is None:
                yield self._of_other(name, tree)
                return
        names = self.parameter_names(optimizer)
        # The state of torch's and dpl's optimizers follows from the gradients, so it cannot differ
        # unless the parameters do. Comparing it too would make a save's pause half as long again.
        is_verified = is_together and _torch.is_library_code(type(optimizer))
        is_own, alone = name in self._local, range(self.rank, self.rank + 1)
        # Every parameter gets an entry, or a rank without state would load another rank's.
        for key, state in ({key: {} for key in parameters} | tree["state"]).items():
            parameter = parameters.get(key)
            place = name, "state", key if parameter is None else names[id(parameter)]
            if is_own or is_local(parameter):
                yield StateEntry(place, state, holders, is_own=True)
            elif shards and parameter is not None:
                # An owner has all of the state. Beside slices, all ranks have what wrappers add.
                keepers = alone if parameter in shards.owners else holders
                if keepers is holders or shards.holds_whole(parameter):
                    yield from (
                        StateEntry((*place, k), value, keepers) for k, value in state.items()
                    )
            else:
                yield StateEntry(
                    place,
                    state,
                    holders,
                    is_verified=is_verified,
                    beside_shards=is_dtensor(parameter),
                )
        for parameter, key, value in optimizer_state.own_slices(shards) if shards else ():
            if id(parameter) in names:
                yield StateEntry((name, "state", names[id(parameter)], key), value, alone)
        groups = [
            options_of(saved) | options | {"params": [names[id(p)] for p in own["params"]]}
            for saved, options, own in zip(
                tree["param_groups"], self._options[name], optimizer.param_groups, strict=True
            )
        ]
        stage = optimizer_state.stage_of(optimizer, self.rank)
        where = (name, LATER_STAGES, str(stage)) if stage else (name,)
        is_own = is_own or any(map(is_local, parameters.values()))
        for key, value in (tree | {"param_groups": groups}).items():
            if key != "state":
                yield StateEntry((*where, key), value, holders, is_own=is_own)


def _is_consolidated(thing: Any) -> bool:
    """Says if it is torch's ZeRO optimizer, which gives its whole state to one rank alone."""
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(thing, module.ZeroRedundancyOptimizer)
