"""Restores one object from the outline of its state, in little more memory than it keeps.

A module's tensors are overwritten where they lie, and `load_state_dict` then copies each onto
itself. Where the script has its own code in there, that code gets new tensors instead.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import world
from dpl.train.checkpoint import nested
from dpl.train.checkpoint.fetch import Fetcher
from dpl.train.checkpoint.restore_optimizer import OptimizerLoading
from dpl.train.checkpoint.stored import StoredTensor, has_shape_of
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.replicas.inventory import is_plain, is_writable
from dpl.train.seams import hooks_of


def prepare(name: str, target: Any, state: Any, fetcher: Fetcher) -> Callable[[], object]:
    """Tells the fetcher what the target needs. Returns what is left to do once that has come."""
    if select := hooks_of(target).select:
        target, state = _torch.below_compiler(target), select(state)
    if isinstance(target, Optimizer) and (loading := OptimizerLoading.of(name, target, state)):
        return loading.prepare(fetcher)
    own = dict(nested.leaves(_own_state(target, state)))
    plainly = isinstance(target, nn.Module) and _torch.is_library_code(target.load_state_dict)
    in_place = set(map(_memory_of, _plainly_loaded(target))) if plainly else set()
    overwritten: dict[Hashable, tuple[str, Tensor, Any]] = {}

    def place(keys: nested.Keys, saved: Any) -> Any:
        now, label = own.get(keys), nested.describe(name, keys)
        if isinstance(now, Tensor) and has_shape_of(saved, now):
            if _can_overwrite(now) and (memory := _memory_of(now)) in in_place:
                overwritten[memory] = label, now, saved  # of tied weights the last counts
                return now
            if is_dtensor(now):
                return fetcher.like(label, now, saved)
        # A module copies all but its extra state, so the rest need take no room on the GPU.
        if isinstance(target, nn.Module) and not str(keys[0]).endswith("_extra_state"):
            return fetcher.whole(saved)
        return fetcher.in_place_of(now, saved)

    placed = nested.map_leaves(place, state)
    for each in overwritten.values():
        fetcher.fill_own_part(*each)
    return partial(target.load_state_dict, placed)


def _own_state(target: Any, saved: Any) -> Any:
    """Returns the target's present state, if that may show where its tensors lie."""
    may_be_sharded = dist.is_available() and dist.is_initialized()
    may_be_elsewhere = may_be_sharded or world.device().type != "cpu"
    has_tensors = any(isinstance(leaf, StoredTensor | Tensor) for _, leaf in nested.leaves(saved))
    if isinstance(target, nn.Module) or (may_be_elsewhere and has_tensors):
        with suppress(Exception):  # some objects have no state until they have loaded one
            return target.state_dict()
    return None


def _plainly_loaded(module: nn.Module) -> Iterator[Tensor]:
    if all(map(_torch.is_library_code, _torch.module_load_steps(module))):
        own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
        yield from filter(_can_overwrite, own)
        for child in module.children():
            yield from _plainly_loaded(child)


def _can_overwrite(tensor: Tensor) -> bool:
    return is_plain(shard := shard_of(tensor)) and is_writable(shard) and shard.numel() > 0


def _memory_of(tensor: Tensor) -> Hashable:
    shard = shard_of(tensor)
    return shard.device, shard.data_ptr(), shard.shape, shard.stride(), shard.dtype
