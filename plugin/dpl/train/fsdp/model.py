"""Checks a `fully_shard` model, and weights the ranks in each of its backward passes."""

import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from dpl import _torch
from dpl.comm import world
from dpl.errors import name_ranks
from dpl.train import dtensors
from dpl.train.fsdp.collectives import ModuleAllGather, ModuleReduceScatter
from dpl.train.gradients.reducer import Reducer
from dpl.train.replicas import inventory
from dpl.train.weighting import pass_weight, weights

_CHANGED_WITHOUT_SYNC = (
    "a rank's share of the batch changed while set_requires_gradient_sync(False) held FSDP's "
    "gradients back, so they cannot be weighted. Leave that on: it gives the same gradients."
)


def sharded_modules(model: nn.Module) -> list[tuple[str, Any]]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # without it there are none
    kind = fsdp.FSDPModule if fsdp else ()
    return [(name, each) for name, each in model.named_modules() if isinstance(each, kind)]


def adopt(model: nn.Module, reducer: Reducer) -> None:
    """Takes over the weighting of the model's sharded parts. It does not communicate."""
    modules = sharded_modules(model)
    for _, module in modules:
        module.reshard()  # a forward pass leaves the root's parameters whole
    units = [(name, unit) for name, module in modules for unit in _torch.fsdp_units(module)]
    _check(model, [unit for _, unit in units], ranks := reducer.scheduler.ranks)
    for module in model.modules():
        held = _torch.members_of(module)[1]
        inventory.leave_to_fsdp(module, {key: p for key, p in held.items() if _spans(p, ranks)})
    if reducer.scheduler.size == 1:
        return
    pass_weight.watch_backward_calls()
    weighting = FsdpModel(reducer, [unit for _, unit in units])
    reducer.owner.fsdp_models.add(weighting)
    for name, unit in units:
        gather, scatter = (
            each.inner if isinstance(each, ModuleAllGather | ModuleReduceScatter) else each
            for each in _torch.fsdp_collectives(unit)
        )
        label = name or type(model).__name__
        _torch.set_fsdp_collectives(
            unit,
            ModuleAllGather(gather, label),
            ModuleReduceScatter(scatter, label, weighting.weight),
        )


def _spans(parameter: Any, ranks: tuple[int, ...]) -> bool:
    """A DTensor of tensor parallelism alone does not, and nothing would reduce its gradient."""
    mesh = parameter.device_mesh.mesh if dtensors.is_dtensor(parameter) else None
    return mesh is not None and set(ranks) <= set(mesh.flatten().tolist())


def _check(model: nn.Module, units: Sequence[Any], ranks: tuple[int, ...]) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(
                f"{name} is still on the meta device. Call model.to_empty(device=dpl.device()) "
                "and give it its values, and only then make the optimizer"
            )
    if not units:
        return
    if (dist.get_rank(), dist.get_world_size()) != (world.rank(), world.size()):
        raise ValueError("fully_shard's process group and dpl must number the ranks alike")
    widest = max((unit.mesh_info.mesh for unit in units), key=lambda mesh: mesh.size())
    if (data_ranks := tuple(sorted(widest.mesh.flatten().tolist()))) != ranks:
        raise ValueError(
            f"fully_shard averages this model over {name_ranks(data_ranks)}, but the optimizer's "
            f"group has {name_ranks(ranks)}. Give DistributedOptimizer and the loader a group= "
            "of the ranks that train on different data"
        )
    if len(ranks) > 1 and any(getattr(u.mesh_info, "shard_mesh_size", 1) == 1 for u in units):
        raise ValueError(
            "this model's mesh has one shard, so it is only replicated. Leave fully_shard out, "
            "and DistributedOptimizer does that"
        )


class FsdpModel:
    """The ranks agree on their weights when a pass comes to its first reduce-scatter."""

    def __init__(self, reducer: Reducer, units: list[Any]) -> None:
        self._reducer = reducer
        self._units = list(map(weakref.ref, units))  # they hold the model
        self._task, self._weight = -1, 1.0
        self._held_back: set[float] = set()  # the shares of passes that FSDP has not reduced yet

    def before_backward(self) -> None:
        """On the script's thread, which on a GPU is not the one that runs the pass."""
        if not all(unit.reduce_grads for ref in self._units if (unit := ref()) is not None):
            self._held_back.add(self._share())

    def _share(self) -> float:
        weight = weights.current(self._reducer.group)
        if not weight.own:
            return 0.0
        return weight.own / weight.total if math.isfinite(weight.total) else -weight.own

    def weight(self) -> float:
        if (task := _torch.current_task()) != self._task:
            self._task = task
            weights.begin_pass(self._reducer.group, accumulating=False)
            changed, self._held_back = bool(self._held_back - {self._share()}), set()
            share = self._reducer.agree_on_share(_CHANGED_WITHOUT_SYNC if changed else None)
            self._weight = share * self._reducer.scheduler.size
        return self._weight
