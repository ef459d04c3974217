"""Restores an optimizer without holding its old state beside the new, or others' parts of it.

The optimizer first loads placeholders, which take no memory. That checks the groups, frees the old
state, and lets shard=True cut out this rank's part. Only what is left is then fetched. Where the
script has its own code in `load_state_dict`, that code gets the values instead.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import heap
from dpl.train import lamb
from dpl.train.checkpoint import nested, sharded_tensors, stored
from dpl.train.checkpoint.fetch import Fetcher
from dpl.train.checkpoint.stored import StoredTensor, has_shape_of
from dpl.train.dtensors import is_dtensor
from dpl.train.seams import StateSlice, hooks_of

# For each load_state_dict that is known, a function that does the same and keeps the given tensors.
_WITHOUT_COPYING: dict[object, Callable[[Any, Any], None]] = {
    Optimizer.load_state_dict: Optimizer.load_state_dict,
    lamb.Lamb.load_state_dict: lamb.load_without_copying,
}


class _Placeholder(NamedTuple):
    tensor: Tensor  # held, so that nothing else gets its id
    keys: nested.Keys
    saved: Any


class OptimizerLoading:
    def __init__(
        self, name: str, optimizer: Optimizer, state: Any, parameters: dict[int, Tensor]
    ) -> None:
        self._name, self._optimizer, self._state = name, optimizer, state
        self._parameters = parameters  # by their numbers in `state`
        self._placeholders: dict[int, _Placeholder] = {}  # by the tensor's id

    @classmethod
    def of(cls, name: str, optimizer: Optimizer, state: Any) -> "OptimizerLoading | None":
        """None if the state is not of torch's form, or has other groups than the optimizer."""
        with suppress(KeyError, TypeError, ValueError):
            groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
            pairs = (zip(saved["params"], own["params"], strict=True) for saved, own in groups)
            return cls(name, optimizer, state, dict(chain.from_iterable(pairs)))
        return None

    def prepare(self, fetcher: Fetcher) -> Callable[[], object]:
        """Tells the fetcher what is needed. Returns what is left to do once that has come."""
        optimizer = self._optimizer
        if not self._load_placeholders():
            placed = nested.map_leaves(partial(self._fetch, fetcher), self._state)
            return partial(optimizer.load_state_dict, placed)

        def fetched(_: nested.Keys, leaf: Any) -> Any:
            found = self._placeholders.get(id(leaf))
            return leaf if found is None else self._fetch(fetcher, found.keys, found.saved)

        if cut := hooks_of(optimizer).cut:
            whole = dict(optimizer.state)
            for part in cut():
                for key, values in part.state.items():
                    if found := self._placeholders.get(id(whole[part.parameter][key])):
                        self._fetch_slice(fetcher, part, values, found.saved)
        for owner, state in optimizer.state.items():
            if isinstance(owner, Tensor):
                state.update(nested.map_leaves(fetched, state))
        return lambda: None

    def _load_placeholders(self) -> bool:
        optimizer = self._optimizer
        load = _WITHOUT_COPYING.get(type(optimizer).load_state_dict)
        steps = optimizer.load_state_dict, *_torch.optimizer_load_hooks(optimizer)
        light = nested.map_leaves(self._placeholder, self._state)
        needs_values = any(isinstance(leaf, StoredTensor) for _, leaf in nested.leaves(light))
        if load is None or needs_values or not all(map(_torch.is_library_code, steps)):
            return False
        load(optimizer, light)
        heap.give_back()
        # A cast, or a class's own __setstate__, may have put other tensors in their places.
        if self._placeholders.keys() <= {id(leaf) for _, leaf in nested.leaves(optimizer.state)}:
            return True
        optimizer.state.clear()
        return False

    def _parameter_of(self, keys: nested.Keys, saved: Any) -> Tensor | None:
        """None unless the value lies where a parameter does, which a step count need not."""
        is_state = len(keys) > 1 and keys[0] == "state"
        is_array = isinstance(saved, StoredTensor | Tensor) and saved.shape
        return self._parameters.get(keys[1]) if is_state and is_array else None

    def _placeholder(self, keys: nested.Keys, saved: Any) -> Any:
        parameter = self._parameter_of(keys, saved)
        if parameter is None or not (isinstance(saved, StoredTensor) or is_dtensor(parameter)):
            return saved
        made = torch.zeros((), dtype=saved.dtype, device=parameter.device).expand(saved.shape)
        self._placeholders[id(made)] = _Placeholder(made, keys, saved)
        return made

    def _fetch(self, fetcher: Fetcher, keys: nested.Keys, saved: Any) -> Any:
        if (parameter := self._parameter_of(keys, saved)) is None:
            return fetcher.whole(saved)
        if not is_dtensor(parameter):
            return fetcher.whole(saved, parameter.device)
        if not has_shape_of(saved, parameter):  # such as a statistic of each column
            parameter = sharded_tensors.replicated(parameter, saved.shape)
        return fetcher.like(nested.describe(self._name, keys), parameter, saved)

    def _fetch_slice(
        self, fetcher: Fetcher, part: StateSlice, values: Tensor, saved: StoredTensor
    ) -> None:
        """A slice counts in the parameter's order in memory, which need not be the file's."""
        parameter = part.parameter
        order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
        boxes = list(stored.boxes(saved.permute(order), part.begin, part.end))
        for box, run in zip(boxes, values.split([box.numel() for box in boxes]), strict=True):
            fetcher.fill(run.view(box.shape), box)
