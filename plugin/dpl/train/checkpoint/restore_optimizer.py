"""Restores an optimizer without holding its old state beside the new, or others' parts of it.

The optimizer first loads placeholders, which take no memory. That frees the old state, and lets
shard=True cut out this rank's part. Only what is left is then read. Where the script has its own
code in `load_state_dict`, that code gets the values instead.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import heap
from dpl.train import lamb
from dpl.train.checkpoint import chunks, encoding, nested, optimizer_state
from dpl.train.checkpoint.optimizer_state import group_sizes
from dpl.train.checkpoint.placement import Placement
from dpl.train.checkpoint.stored import Saved, StoredTensor
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.replicas.inventory import is_plain
from dpl.train.seams import hooks_of
from dpl.train.sharding.optimizers import is_own_state
from dpl.train.sharding.slices import SCALAR_STATE

# For each load_state_dict that is known, a function that does the same and keeps the given tensors.
_WITHOUT_COPYING: dict[object, Callable[[Any, Any], None]] = {
    Optimizer.load_state_dict: Optimizer.load_state_dict,
    lamb.Lamb.load_state_dict: lamb.load_without_copying,
}
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"}


class OptimizerLoading:
    def __init__(self, optimizer: Optimizer, saved: Saved) -> None:
        self._optimizer, self._state, self._identity = optimizer, saved.outline, saved.optimizer
        steps = optimizer.load_state_dict, *_torch.optimizer_load_hooks(optimizer)
        is_library_code = all(map(_torch.is_library_code, steps))
        self._load = (
            _WITHOUT_COPYING.get(type(optimizer).load_state_dict) if is_library_code else None
        )
        parameters = optimizer_state.numbered_parameters(optimizer, self._state)
        self.is_known_to_fit = parameters is not None
        self._parameters = parameters or {}
        self._old: dict[nested.Keys, Tensor] = {}
        # By their ids. Each is held, so that nothing else gets its id.
        self._placeholders: dict[int, tuple[Tensor, nested.Keys, StoredTensor]] = {}

    def misfit(self) -> str | None:
        optimizer, state = self._optimizer, self._state
        if problem := self._other_kind():
            return problem
        if self._load is None:  # its own code may convert the state
            return None
        if not optimizer_state.has_torchs_form(state):
            return "what was saved is no optimizer's state"
        if not self.is_known_to_fit:
            own, saved = group_sizes(optimizer.param_groups), group_sizes(state["param_groups"])
            return f"its groups hold {own} parameters, and the saved ones {saved}"
        is_known = _torch.is_library_code(type(optimizer))
        if is_known and not isinstance(optimizer, torch.optim.LBFGS | torch.optim.Adafactor):
            for number, parameter in self._parameters.items():
                for key, value in state["state"].get(number, {}).items():
                    shape = None if key in SCALAR_STATE else getattr(value, "shape", None)
                    if shape and shape != parameter.shape and is_own_state(optimizer, key):
                        own_shape = tuple(parameter.shape)
                        return f"it has {key!r} in shape {shape} for a parameter of {own_shape}"
        return None

    def _other_kind(self) -> str | None:
        own, saved = optimizer_state.identity_of(self._optimizer), self._identity
        if saved and saved["classes"] and own["classes"]:
            (mine, *my_bases), (theirs, *their_bases) = own["classes"], saved["classes"]
            is_related = mine in (theirs, *their_bases) or theirs in my_bases
            # A class that was renamed, or that takes the place of torch's, has the same options.
            if not (is_related or own["options"] == saved["options"]):
                return f"it is a {mine}, and the saved state is that of a {theirs}"
        elif optimizer_state.has_torchs_form(self._state):
            # Older checkpoints name no class. A new release of torch may add options, but only
            # another optimizer both has options and lacks some.
            for group in self._state["param_groups"][:1]:
                known = {*self._optimizer.param_groups[0], *_SET_BY_SCHEDULERS, "param_names"}
                if (extra := group.keys() - known) and set(own["options"]) - group.keys():
                    return f"the saved state is another optimizer's, with the option {min(extra)}"
        return None

    def load(self, placement: Placement) -> None:
        with placement.stage():
            state = self._with_options(placement)
        with placement.stage():
            if is_loaded := self._load_placeholders(state):
                self._replace_placeholders(placement)
            else:
                state = nested.map_leaves(partial(self._request, placement), state)
        with placement.stage():
            if not is_loaded:
                self._optimizer.load_state_dict(state)

    def _with_options(self, placement: Placement) -> Any:
        """Takes step counts too, since they decide how shard=True cuts the state."""
        options = dict(nested.leaves(self._optimizer.param_groups, ("param_groups",)))

        def request(keys: nested.Keys, leaf: Any) -> Any:
            if self._parameter_of(keys, leaf) is not None:
                return leaf
            if keys[:1] == ("state",) and keys[1] in self._parameters:
                return placement.whole(leaf, ties=False)  # under shard=True, many share a count
            return placement.in_place_of(options.get(keys), leaf)

        return encoding.decoded(nested.map_leaves(request, self._state))

    def _replace_placeholders(self, placement: Placement) -> None:
        optimizer = self._optimizer

        def requested(_: nested.Keys, leaf: Any) -> Any:
            found = self._placeholders.get(id(leaf))
            return leaf if found is None else self._request(placement, *found[1:])

        if cut := hooks_of(optimizer).cut:
            whole = dict(optimizer.state)
            for part in cut():
                for key, values in part.state.items():
                    if found := self._placeholders.get(id(whole[part.parameter][key])):
                        for chunk in chunks.of_range(part.parameter, part.begin, values):
                            placement.fill_chunk(chunk, found[2])
        for owner, state in optimizer.state.items():
            if isinstance(owner, Tensor):
                state.update(nested.map_leaves(requested, state))

    def _load_placeholders(self, state: Any) -> bool:
        optimizer = self._optimizer
        if self._load is None:
            return False
        light = nested.map_leaves(self._placeholder, state)
        self._old = {} if hooks_of(optimizer).cut else dict(self._reusable())
        for group in light["param_groups"]:
            group["params"] = _Numbers(group["params"])
        self._load(optimizer, light)
        heap.give_back()
        # A cast, or a class's own __setstate__, may have put other tensors in their places.
        if self._placeholders.keys() <= {id(leaf) for _, leaf in nested.leaves(optimizer.state)}:
            return True
        optimizer.state.clear()
        return False

    def _reusable(self) -> Iterator[tuple[nested.Keys, Tensor]]:
        """Lists the present state that can be overwritten, since fresh pages are slow to fill."""
        taken = set()
        for _, keys, saved in self._placeholders.values():
            parameter, state = self._parameters[keys[1]], self._optimizer.state
            old = state.get(parameter, {}).get(keys[2]) if len(keys) == 3 else None
            if type(old) is not Tensor or not is_plain(old) or old.data_ptr() in taken:
                continue
            wanted = saved.shape, saved.dtype, parameter.stride(), parameter.device
            is_alike = (old.shape, old.dtype, old.stride(), old.device) == wanted
            if is_alike and not (old.requires_grad or old.is_inference()):
                taken.add(old.data_ptr())
                yield keys, old

    def _parameter_of(self, keys: nested.Keys, saved: Any) -> Tensor | None:
        """None unless the value lies where a parameter does, which a step count need not."""
        is_array = isinstance(saved, StoredTensor) and saved.shape and keys[-1] not in SCALAR_STATE
        return self._parameters.get(keys[1]) if is_array and keys[0] == "state" else None

    def _placeholder(self, keys: nested.Keys, saved: Any) -> Any:
        if (parameter := self._parameter_of(keys, saved)) is None:
            return saved
        made = torch.zeros((), dtype=saved.dtype, device=parameter.device).expand(saved.shape)
        self._placeholders[id(made)] = made, keys, saved
        return made

    def _request(self, placement: Placement, keys: nested.Keys, saved: Any) -> Any:
        parameter: Any = self._parameter_of(keys, saved)
        if parameter is None:
            return saved
        if keys in self._old:
            return placement.fill(self._old.pop(keys), saved)
        if is_plain(parameter) and saved.shape == parameter.shape:
            return placement.like(parameter, saved)  # fused kernels need the parameter's layout
        if saved.stays_plain or not is_dtensor(parameter):
            return placement.whole(saved, parameter.device)
        if saved.shape != parameter.shape:  # such as a statistic of each column, which all hold
            values = shard_of(parameter).new_empty(saved.shape)
            parameter = type(parameter).from_local(values, parameter.device_mesh)
        return placement.like(parameter, saved)


class _Numbers(list[Any]):
    """torch searches a group for each tensor, which in a plain list takes quadratic time."""

    @cached_property
    def _members(self) -> set[Any]:
        return set(self)

    def __contains__(self, number: object) -> bool:
        return number in self._members
