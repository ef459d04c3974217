"""Assigns parameters to ranks, updates this rank's part, and gathers the new weights."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import _native, tensors
from dpl.comm.backends.base import ranges_of
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import Header, Operation
from dpl.errors import DplError
from dpl.replacing import replaced
from dpl.train import clipping, layout_cache
from dpl.train.replicas.inventory import is_plain
from dpl.train.replicas.local import is_local
from dpl.train.replicas.replica import Replica
from dpl.train.sharding import optimizers, plan, slices
from dpl.train.sharding.slices import ParamState, ShardedSet, Slice


class Shards:
    """Holds this rank's part of an optimizer's state.

    Parameters get an owner with their first gradient or state, which all ranks see alike. A local
    parameter is left to its rank.
    """

    def __init__(self, rank: int, size: int, use_slices: bool, replica: Replica) -> None:
        self._rank, self._size, self._use_slices = rank, size, use_slices
        self._replica, self._revision = replica, -1
        self._places: int | None = None  # a digest of the forms and addresses in `_shared`
        # Keyed by slices' proxies and by whole parameters. Wrappers may add to any parameter's.
        self.states: dict[Any, ParamState] = defaultdict(dict)
        self.sharded_sets: list[ShardedSet] = []
        self.owners: dict[Tensor, int] = {}  # of the parameters that are kept whole
        self.keys: set[Any] = set()  # of the entries that step() keeps, on any rank
        self.with_state: set[int] = set()  # the ids of the parameters that have those
        self._loads = [0] * size
        self._placed: set[int] = set()
        self._shared: dict[int, Tensor] = {}  # the parameters that are not local, by id
        self._groups: dict[int, int] = {}  # the parameter group of each of those
        self._aliases: dict[int, int] = {}  # see plan.clusters
        self._has_news = False  # so the ranks must compare `keys`

    def _follow(self) -> None:
        """Catches up with parameters that have come, gone, or moved in memory."""
        replica, places = self._replica, _native.places_of(list(self._shared.values()))
        if self._revision == replica.revision and places is not None and places == self._places:
            return
        if not self._placed.isdisjoint(map(id, replica.local)):
            raise DplError("with shard=True, call dpl.local() before the parameter has state")
        listed = [
            (index, parameter)
            for index, group in enumerate(replica.optimizer.param_groups)
            for parameter in group["params"]
            if is_plain(parameter) and not is_local(parameter)
        ]
        self._shared = {id(parameter): parameter for _, parameter in listed}
        self._groups = {id(parameter): index for index, parameter in listed}
        clusters = plan.clusters([_extent(parameter) for _, parameter in listed])
        self._aliases = {id(listed[place][1]): first for place, first in clusters.items()}
        for sharded_set in self.sharded_sets:
            sharded_set.follow(self._groups, self.states)
        self._revision = replica.revision
        self._places = _native.places_of(list(self._shared.values()))

    def _refuse_divided_aliases(self) -> None:
        """Parameters that have come to share memory after they were placed may have two owners."""
        owners: dict[int, list[int | None]] = defaultdict(list)
        updated = set()
        for key, cluster in self._aliases.items():
            owner = self.owners.get(parameter := self._shared[key])
            if parameter.grad is not None:
                updated.add(cluster)
            # A sliced parameter is gathered with its set, even when it has no gradient.
            if key in self._placed and (owner is None or parameter.grad is not None):
                owners[cluster].append(owner)
        held = map(owners.__getitem__, updated)
        if any(len(each) > 1 and (None in each or len(set(each)) > 1) for each in held):
            raise DplError(
                "with shard=True, two parameters that have optimizer state have come to share "
                "their memory, so the ranks would overwrite each other's updates. Tie them before "
                "the first step, or let both modules hold the same parameter."
            )

    def _place(self, parameters: list[Tensor], age: Callable[[Tensor], Hashable]) -> None:
        """Gives parameters owners. Only those of one `age` share a slice; None means whole."""
        alike: dict[Hashable, list[Tensor]] = defaultdict(list)
        whole: dict[Hashable, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            if id(parameter) in self._aliases:  # one rank must make all updates of that memory
                whole["alias", self._aliases[id(parameter)]].append(parameter)
            elif self._use_slices and slices.can_slice(parameter) and age(parameter) is not None:
                kind = parameter.device, parameter.dtype, age(parameter)
                alike[self._groups[id(parameter)], *kind].append(parameter)
            else:
                whole[id(parameter)].append(parameter)
        for each in alike.values():
            self.sharded_sets.append(sharded_set := ShardedSet(each, self._rank, self._size))
            sharded_set.follow(self._groups, self.states)
        costs = [sum(map(self._cost_of, each)) for each in whole.values()]
        taken = {self._aliases.get(id(p)): owner for p, owner in self.owners.items()}
        for each, owner in zip(whole.values(), plan.assign_owners(costs, self._loads), strict=True):
            cluster = self._aliases.get(id(each[0]))
            self.owners.update(
                dict.fromkeys(each, owner if cluster is None else taken.get(cluster, owner))
            )
        self._placed.update(map(id, parameters))

    def _cost_of(self, parameter: Tensor) -> int:
        optimizer = self._replica.optimizer
        group = optimizer.param_groups[self._groups[id(parameter)]]
        return optimizers.cost_of_update(optimizer, group, parameter)

    def take_state(self, states: dict[Any, ParamState]) -> None:
        """Cuts the optimizer's whole state down to this rank's part, in place."""
        self._follow()
        self.states, optimizer = states, self._replica.optimizer
        whole = {}
        for parameter in self._shared.values():
            state = states.get(parameter, {})
            if own := {key: state[key] for key in state if optimizers.is_own_state(optimizer, key)}:
                whole[parameter] = own
                self.keys.update(own)
        self._place(list(whole), lambda parameter: _age(whole[parameter]))
        self.with_state.update(map(id, whole))
        for sharded_set in self.sharded_sets:
            sharded_set.take_state(whole, states)
        for parameter, own in whole.items():
            if self.holds_whole(parameter):
                continue
            if rest := {k: v for k, v in states.pop(parameter).items() if k not in own}:
                states[parameter] = rest

    def holds_whole(self, parameter: Tensor) -> bool:
        return id(parameter) not in self._placed or self.owners.get(parameter) == self._rank

    def updates_whole(self, parameter: Tensor) -> bool:
        return self.owners.get(parameter) == self._rank or is_local(parameter)

    def forget(self, parameter: Tensor) -> None:
        """Drops all that this rank has of a parameter's state."""
        self.states.pop(parameter, None)
        self.with_state.discard(id(parameter))
        for sharded_set in self.sharded_sets:
            if sharded_set.forget(parameter, self.states):
                self._placed.discard(id(parameter))
                self._places = None  # so that the set follows its other members anew
        self.sharded_sets = [each for each in self.sharded_sets if not each.is_empty]

    def forget_all(self) -> None:
        self.states.clear()
        self.with_state.clear()
        self.sharded_sets, self._placed = [], set(map(id, self.owners))

    def update(self, optimizer: Optimizer, factor: Tensor | None) -> None:
        """Multiplies all gradients by `factor`, and updates this rank's part."""
        with self.updating(optimizer, factor):
            if self.owners or self._replica.local or not self._use_slices:
                with only_whole_tensors(optimizer, self):
                    _bare_step(optimizer)

    @contextmanager
    def updating(self, optimizer: Optimizer, factor: Tensor | None) -> Iterator[None]:
        """Does as `update`, but leaves the whole tensors to the block."""
        self._follow()
        if new := self._getting_state():
            self._place([p for p in new if id(p) not in self._placed], lambda _: ())
            self.with_state.update(map(id, new))
            self._has_news = True
        if self._aliases:
            self._refuse_divided_aliases()
        with replaced(optimizer, state=self.states):
            active = [
                each
                for c in self.sharded_sets
                for each in c.active_slices(self.states, self._groups)
            ]
            if factor is not None and not (factor.is_cpu and factor.item() == 1):
                # A fused kernel scales the gradient that it reads anyway, and writes it back.
                # On a GPU, cutting out the rest would cost the host more than that saves.
                folded = [
                    each
                    for each in active
                    if each.proxy.is_cpu
                    and each.in_place
                    and each.proxy.dtype == torch.float32
                    and _fuses(optimizer, each)
                ]
                clipping.scale_gradients(_gradients_apart_from(self._replica, folded), factor)
                _update_slices(optimizer, folded, (1 / factor).float())
                done = set(folded)
                active = [each for each in active if each not in done]
            _update_slices(optimizer, active, None)
            try:
                yield
            finally:
                for sharded_set in self.sharded_sets:
                    sharded_set.restore_gradients()

    def _getting_state(self) -> list[Tensor]:
        """Lists the parameters that have a gradient, and no state yet."""
        if self.with_state.issuperset(self._shared):
            return []
        stateless = filterfalse(self.with_state.__contains__, self._shared)
        return [p for p in map(self._shared.__getitem__, stateless) if p.grad is not None]

    def gathering(self, channel: Hashable) -> Operation:
        """Gives every rank the weights that the others have just updated."""
        groups = self._groups
        sharded_sets = [
            sharded_set
            for sharded_set in self.sharded_sets
            if any(p.grad is not None for p in sharded_set.parameters)
        ]
        updated = (p for p in self.owners if p.grad is not None and id(p) in groups)
        whole = sorted(updated, key=self.owners.__getitem__)
        outline = [[each.geometry for each in sharded_sets], [p.nbytes for p in whole]]

        def run(comm: Communicator, all_metadata: Any) -> None:
            for sharded_set in sharded_sets:
                sharded_set.ownership.gather(comm)
            for alike in tensors.by_device_and_dtype(whole).values():
                self._gather_whole(comm, alike)
            _torch.increment_versions([p for one in sharded_sets for p in one.parameters] + whole)
            if self._has_news:
                self.keys.update(*comm.compare(self._own_keys()))
                self._has_news = False

        details = (("parameters with gradients", zlib.crc32(repr(outline).encode())),)
        return Operation(Header(channel, "gather weights", details), run)

    def _own_keys(self) -> set[Any]:
        optimizer = self._replica.optimizer
        held = [each.proxy for sharded_set in self.sharded_sets for each in sharded_set.slices]
        held += [parameter for parameter, owner in self.owners.items() if owner == self._rank]
        keys = {key for each in held for key in self.states.get(each, ())}
        # What a wrapper keeps is on every rank, so also for the parameters that others own.
        others = (state for p, state in self.states.items() if not self.holds_whole(p))
        return {key for key in keys.difference(*others) if optimizers.is_own_state(optimizer, key)}

    def _gather_whole(self, comm: Communicator, parameters: list[Tensor]) -> None:
        lengths = [0] * self._size
        for parameter in parameters:
            lengths[self.owners[parameter]] += parameter.nbytes
        values = [tensors.plain(parameter) for parameter in parameters]
        comm.allgather(values, ranges_of(lengths))
        for parameter, copy in zip(parameters, values, strict=True):
            if copy is not parameter:
                parameter.data.copy_(copy)


@contextmanager
def only_whole_tensors(optimizer: Optimizer, shards: Shards) -> Iterator[None]:
    """Leaves this rank's whole tensors in the optimizer's own groups, which may hold counters."""
    everything = [group["params"] for group in optimizer.param_groups]
    try:
        for group in optimizer.param_groups:
            group["params"] = [p for p in group["params"] if shards.updates_whole(p)]
        with replaced(optimizer, grad_scale=None):
            yield
    finally:
        for group, parameters in zip(optimizer.param_groups, everything, strict=True):
            group["params"] = parameters


def _extent(parameter: Tensor) -> tuple[int, int]:
    """Returns the addresses between which its elements lie."""
    reach = sum(
        (n - 1) * stride for n, stride in zip(parameter.shape, parameter.stride(), strict=True)
    )
    start = parameter.data_ptr()
    return start, start + (reach + 1) * parameter.itemsize * bool(parameter.numel())


def _fuses(optimizer: Optimizer, active: Slice) -> bool:
    assert active.group is not None
    return optimizers.fuses(optimizer, optimizer.param_groups[active.group], active.proxy)


def _age(state: ParamState) -> Hashable:
    if any(isinstance(value, Tensor) and value.is_sparse for value in state.values()):
        return None
    scalars = (float(value) for key, value in state.items() if key in slices.SCALAR_STATE)
    return tuple(key for key, value in state.items() if value is not None), *scalars


def _gradients_apart_from(replica: Replica, done: Sequence[Slice]) -> clipping.Gradients:
    pieces = defaultdict(list)
    for piece in (piece for each in done for piece in each.pieces):
        pieces[id(piece.parameter)].append(piece)
    others = replica.optimized + replica.local
    if pieces:
        others = [parameter for parameter in others if id(parameter) not in pieces]
    rest = layout_cache.gradients_of(others)
    for own in pieces.values():
        gradient = own[0].parameter.grad
        assert gradient is not None
        elements = tensors.flat(gradient)
        ends = [0, *sorted(end for piece in own for end in (piece.begin, piece.end)), len(elements)]
        rest += [elements[a:b] for a, b in zip(ends[::2], ends[1::2], strict=True) if a < b]
    return rest


def _update_slices(optimizer: Optimizer, loaded: Sequence[Slice], divisor: Tensor | None) -> None:
    alike = defaultdict(list)
    for each in loaded:
        state = optimizer.state[each.proxy]
        # Fused SGD needs all its tensors to have a momentum, or none.
        alike[each.group, each.kind, not state].append((each.proxy, state))
    groups = []
    for (index, _, _), members in alike.items():
        assert index is not None
        proxies, states = zip(*members, strict=True)
        group = optimizer.param_groups[index] | {"params": list(proxies)}
        if optimizers.fuses(optimizer, group, proxies[0]):
            group.update(fused=True, foreach=False)
            _move_steps_to(proxies[0].device, states)
        groups.append(group)
    if not groups:
        return
    for each in loaded:
        each.load()
    try:
        with replaced(optimizer, param_groups=groups, grad_scale=divisor):
            _bare_step(optimizer)
    finally:
        for each in loaded:
            each.store()


def _move_steps_to(device: torch.device, states: Sequence[ParamState]) -> None:
    """Moves step counts for the fused kernels. Loading puts them where the unfused want them."""
    for index in _misplaced([state.get("step") for state in states], device):
        states[index]["step"] = states[index]["step"].to(device, torch.float32)


@layout_cache.by_layout
def _misplaced(steps: list[Tensor | None], device: torch.device) -> list[int]:
    return [
        index
        for index, step in enumerate(steps)
        if step is not None and (step.device, step.dtype) != (device, torch.float32)
    ]


def _bare_step(optimizer: Optimizer) -> None:
    """Runs the optimizer's step without its hooks, which must see the script's own parameters."""
    _torch.without_step_hooks(type(optimizer).step)(optimizer)
