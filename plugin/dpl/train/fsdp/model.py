"""Checks a `fully_shard` model, and weights the ranks in each of its backward passes."""

import math
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dpl import _torch
from dpl.comm import world
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.no_compile import no_compile
from dpl.errors import MismatchError, disagreement, name_ranks
from dpl.train import dtensors
from dpl.train.fsdp.collectives import ModuleAllGather, ModuleReduceScatter
from dpl.train.gradients import agreement
from dpl.train.gradients.reducer import common_share
from dpl.train.group import TrainingGroup
from dpl.train.replicas import inventory
from dpl.train.weighting import weights

# One reduce-scatter: the module, and the parameters in it that this rank had no gradient for.
Reduced = tuple[str, tuple[str, ...]]
_OURS = ModuleAllGather, ModuleReduceScatter
_RESHARDS = "_dpl_reshards"
_PASS = Header("fsdp", "FSDP's backward")
_CHANGED_WITHOUT_SYNC = (
    "a rank's share of the batch changed while set_requires_gradient_sync(False) held FSDP's "
    "gradients back, so they cannot be weighted. Leave that on: it gives the same gradients."
)


def sharded_modules(model: nn.Module) -> list[tuple[str, Any]]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # without it there are none
    kind = fsdp.FSDPModule if fsdp else ()
    return [(name, each) for name, each in model.named_modules() if isinstance(each, kind)]


def adopt(model: nn.Module, owner: TrainingGroup) -> None:
    """Takes over the weighting of the model's sharded parts. It does not communicate."""
    modules = sharded_modules(model)
    for _, module in modules:
        module.reshard()  # a forward pass leaves the root's parameters whole
    units = [(name, unit) for name, module in modules for unit in _torch.fsdp_units(module)]
    _check(model, [unit for _, unit in units], ranks := owner.scheduler.ranks)
    for module in model.modules():
        held = _torch.members_of(module)[1]
        inventory.leave_to_fsdp(module, {key: p for key, p in held.items() if _spans(p, ranks)})
    if modules and not hasattr(root := modules[0][1], _RESHARDS):
        vars(root)[_RESHARDS] = root.register_forward_hook(_reshard_after_evaluation)
    if owner.scheduler.size > 1:
        labelled = [(name or type(model).__name__, unit) for name, unit in units]
        owner.add_fsdp_model(FsdpModel(owner, labelled, {id(m) for _, m in modules}))


@no_compile
def _reshard_after_evaluation(root: Any, inputs: Any, output: Any) -> None:
    """FSDP leaves the root's parameters whole for backward, and would lose an edit of those."""
    if not (root.training and torch.is_grad_enabled()) and _torch.current_task() == -1:
        root.reshard()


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

    def __init__(
        self, owner: TrainingGroup, units: list[tuple[str, Any]], module_ids: set[int]
    ) -> None:
        """The units keep this object alive, and it holds them weakly."""
        self._owner, self.module_ids = owner, module_ids
        self._units = [(label, weakref.ref(unit)) for label, unit in units]
        self._task, self._weight = -1, 1.0
        self._held_back: set[float] = set()  # the shares of passes that FSDP has not reduced yet
        self._reductions: list[Reduced] = []
        for label, unit in units:
            self._stand_in(label, unit)
            _torch.before_fsdp_reduces(unit, partial(self._note_reduction, label))

    def _alive(self) -> list[tuple[str, Any]]:
        return [(label, unit) for label, ref in self._units if (unit := ref()) is not None]

    def _stand_in(self, label: str, unit: Any) -> None:
        gather, scatter = (
            each.inner if isinstance(each, _OURS) else each
            for each in _torch.fsdp_collectives(unit)
        )
        _torch.set_fsdp_collectives(
            unit, ModuleAllGather(gather, label), ModuleReduceScatter(scatter, label, self.weight)
        )

    def before_backward(self) -> None:
        """On the script's thread, which on a GPU is not the one that runs the pass."""
        units = self._alive()
        for label, unit in units:
            # Several of FSDP's public setters replace the collectives.
            if not all(isinstance(each, _OURS) for each in _torch.fsdp_collectives(unit)):
                self._stand_in(label, unit)
        if not all(unit.reduce_grads for _, unit in units):
            self._held_back.add(self._share())

    @property
    def holds_gradients_back(self) -> bool:
        return bool(self._held_back)

    def is_reached_by(self, leaves: Iterable[Tensor]) -> bool:
        found = (_torch.fsdp_whole_parameters(unit) for _, unit in self._alive())
        own = {id(whole) for each in found for _, whole, _ in each}
        return not own.isdisjoint(map(id, leaves))

    def _note_reduction(self, label: str, unit: Any) -> None:
        if unit.reduce_grads:
            listed = _torch.fsdp_whole_parameters(unit)
            unused = (
                name for name, whole, is_used in listed if whole.requires_grad and not is_used
            )
            self._reductions.append((label, tuple(unused)))

    def take_reductions(self) -> list[Reduced]:
        """Lists what FSDP has reduced since the last call, for step() to compare."""
        found, self._reductions = self._reductions, []
        return found

    def _share(self) -> float:
        weight = self._owner.weight
        if not weight.own:
            return 0.0
        return weight.own / weight.total if math.isfinite(weight.total) else -weight.own

    def weight(self) -> float:
        if (task := _torch.current_task()) != self._task:
            self._task = task
            weights.begin_pass(self._owner.group, accumulating=False)
            changed, self._held_back = bool(self._held_back - {self._share()}), set()
            self._weight = self._agree_on_share(changed) * self._owner.scheduler.size
        return self._weight

    def _agree_on_share(self, has_changed: bool) -> float:
        """Collective. All ranks raise if the share of one has changed since it held back."""
        own, ranks = agreement.rank_weight(self._owner), self._owner.scheduler.ranks
        even = own.total == own.weight * len(ranks)

        def run(comm: Communicator, all_metadata: AllMetadata) -> float:
            for (*_, changed), members in all_metadata.items():
                if changed:
                    raise MismatchError(_CHANGED_WITHOUT_SYNC, [ranks[index] for index in members])
            if len(all_metadata) == 1 and (share := common_share(comm, own, even)) is not None:
                return share
            return agreement.shares(comm.compare(own), ranks)[comm.rank]

        operation = Operation(_PASS, run, (own.total, own.batch, even, has_changed))
        operation.advice = "Under fully_shard, every rank makes every pass, even at weight 0."
        share: float = self._owner.scheduler.run(operation)
        return share


def take_reductions(owner: TrainingGroup, module_ids: Collection[int]) -> tuple[Reduced, ...]:
    """Takes those of one model. Any other may be garbage that some rank has collected already."""
    own = [model for model in owner.fsdp_models if not model.module_ids.isdisjoint(module_ids)]
    return tuple(each for model in own for each in model.take_reductions())


def reductions_differ(by_rank: Mapping[int, Sequence[Reduced]]) -> MismatchError:
    """FSDP joins the gradients that a rank has into one tensor, whichever those are."""

    def describe(reduced: Reduced | None) -> str:
        if reduced is None:
            return "no further module"
        label, unused = reduced
        return f"{label}, with no gradient for {', '.join(unused)}" if unused else f"all of {label}"

    first = next(row for row in zip_longest(*by_rank.values()) if len(set(row)) > 1)
    return disagreement(
        "FSDP has added up the gradients of different parameters, so no update is made",
        dict(zip(by_rank, map(describe, first), strict=True)),
        "Under fully_shard, every rank must use the same parameters in each pass. Run a layer on "
        "no samples rather than skip it, or call set_reduce_scatter_unused_params(True).",
    )
