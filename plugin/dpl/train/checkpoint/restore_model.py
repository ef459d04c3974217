"""Checks that a model fits its saved state, and overwrites its tensors where they lie.

Where the script has its own code in `load_state_dict`, that code gets new tensors instead.
"""

from collections.abc import Hashable, Iterator
from itertools import accumulate, chain
from typing import Any

from torch import Tensor, nn

from dpl import _torch
from dpl.train.checkpoint import encoding, nested
from dpl.train.checkpoint.placement import Placement
from dpl.train.checkpoint.state import state_if_any
from dpl.train.checkpoint.stored import Saved, StoredTensor
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.replicas import local
from dpl.train.replicas.inventory import Inventory, is_plain, is_writable
from dpl.train.seams import hooks_of


class ModelLoading:
    def __init__(self, model: nn.Module, saved: Saved) -> None:
        self._model, self._state, self._own_keys = model, saved.outline, saved.own_keys
        if select := hooks_of(model).select:
            self._model, self._state = _torch.below_compiler(model), select(self._state)
        self._now: dict[str, Any] = state_if_any(self._model) or {}
        self._has_own_method = not _torch.is_library_code(self._model.load_state_dict)
        self._differences = dict(self._compare()) if isinstance(self._state, dict) else {"": ""}
        self.is_known_to_fit = not self._differences

    def _compare(self) -> Iterator[tuple[str, str]]:
        for key, now in self._now.items():
            if key not in self._state:
                yield key, f"{key} was not saved"
            elif _has_shape(now) and not key.endswith("_extra_state"):
                shape = getattr(self._state[key], "shape", None)
                if shape is not None and shape != now.shape:
                    yield key, f"{key} has the shape {tuple(now.shape)}, and was saved as {shape}"
        for key in self._state:
            if key not in self._now:
                yield str(key), f"it has no place for {key}"

    def misfit(self) -> str | None:
        """Names a difference that no hook or method of the model's own could bridge."""
        if self._has_own_method or not (self._now and self._differences):
            return None
        modules = dict(self._model.named_modules(remove_duplicate=False))
        for key, problem in self._differences.items():
            paths = accumulate(key.split(".")[:-1], lambda path, part: f"{path}.{part}")
            if all(_loads_as_usual(modules[path]) for path in ("", *paths) if path in modules):
                return problem
        return None

    def load(self, placement: Placement) -> None:
        with placement.stage():
            state = self._placed(placement)
        with placement.stage():
            self._load(state)

    def _placed(self, placement: Placement) -> Any:
        present = dict(nested.leaves(self._now))
        may_overwrite = self.is_known_to_fit and not self._has_own_method
        in_place = set(map(_memory_of, _plainly_loaded(self._model))) if may_overwrite else set()
        overwritten: dict[Hashable, tuple[Tensor, StoredTensor]] = {}

        def place(keys: nested.Keys, saved: Any) -> Any:
            now: Any = present.get(keys)
            if not isinstance(saved, StoredTensor):
                return saved
            can_fill = isinstance(now, Tensor) and _can_overwrite(now) and saved.shape == now.shape
            if can_fill and (memory := _memory_of(now)) in in_place:
                overwritten[memory] = now, saved  # of tied weights the last counts
                return now
            if is_dtensor(now) or str(keys[0]).endswith("_extra_state"):
                return placement.in_place_of(now, saved)
            return placement.whole(saved)  # the module copies it, so it needs no room on the GPU

        state = nested.map_leaves(place, self._state)
        for each in overwritten.values():
            placement.fill(*each)
        return state

    def _load(self, state: Any) -> None:
        model = self._model
        is_done = self.is_known_to_fit and all(state[key] is now for key, now in self._now.items())
        if is_done and not self._has_own_method and all(map(_has_no_hooks, model.modules())):
            # load_state_dict would copy each tensor onto itself, in a time that grows with the
            # square of the number of a module's children.
            _torch.increment_versions([t for t in state.values() if isinstance(t, Tensor)])
        else:
            model.load_state_dict(encoding.decoded(state))
        if self._own_keys:  # so that wrapping the model later overwrites no rank's own buffer
            for buffer in Inventory(model).buffers:
                if buffer.name in self._own_keys:
                    local.mark_buffers(buffer.module, True)


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.is_nested)


def _loads_as_usual(module: nn.Module) -> bool:
    step, *hooks = _torch.module_load_steps(module)
    is_usual = getattr(step, "__qualname__", "").startswith("Module.")
    return is_usual and not (hooks or _torch.module_load_post_hooks(module))


def _has_no_hooks(module: nn.Module) -> bool:
    step, *hooks = _torch.module_load_steps(module)
    has_extra_state = type(module).set_extra_state is not nn.Module.set_extra_state
    has_hooks = hooks or has_extra_state or _torch.module_load_post_hooks(module)
    return _torch.is_library_code(step) and not has_hooks


def _plainly_loaded(module: nn.Module) -> Iterator[Tensor]:
    if all(map(_torch.is_library_code, _torch.module_load_steps(module))):
        own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
        yield from filter(_can_overwrite, own)
        for child in module.children():
            yield from _plainly_loaded(child)


def _can_overwrite(tensor: Tensor) -> bool:
    return is_plain(shard := shard_of(tensor)) and is_writable(shard) and shard.numel() > 0


def _memory_of(tensor: Any) -> Hashable:
    shard = shard_of(tensor)
    return shard.device, shard.data_ptr(), shard.shape, shard.stride(), shard.dtype
