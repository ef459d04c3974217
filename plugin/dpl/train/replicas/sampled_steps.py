"""Watches a few early steps closely, for two faults that a comparison of the model cannot show.

- A module outside the wrapped model, such as a teacher, runs in training and differs between the
  ranks. Only a global forward hook can find it, so that is in place for those steps alone.
- All ranks compute the same gradient, as when each reads the whole dataset under one seed.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.no_compile import no_compile
from dpl.comm.warn import warn
from dpl.train.group import TrainingGroup, all_steppers, training_group, training_groups
from dpl.train.replicas import checksums, copying
from dpl.train.replicas.comparison import Drift, compare_replicas, over
from dpl.train.replicas.inventory import Inventory, Named, is_plain
from dpl.train.replicas.replica import Replica

# Not the first, since a script may compile its model after wrapping, and the hook would upset that.
_WATCHED = 2, 32
_SAME_GRADIENT = (
    "all ranks compute the same gradient, so the job does the work of one process several times "
    "over. Give each rank its own samples: use dpl.DataLoader in place of torch's, or seed what "
    "draws the samples with dpl.rank()."
)


class SampledSteps:
    """Belongs to one wrapped optimizer."""

    def __init__(self, replica: Replica, owner: TrainingGroup, channel: Hashable) -> None:
        self._replica, self._owner = replica, owner
        self._header = Header(channel, "comparison of other modules")
        self._hooks = ExitStack()
        self._modules: dict[int, weakref.ref[nn.Module]] = {}
        self._sums: dict[int, Tensor] = {}  # of each parameter's gradient on this rank
        weakref.finalize(self, self._hooks.close).atexit = False

    def after_round(self, step: int, joined: bool) -> None:
        """Collective at a watched step, unless some ranks may have left a join() block."""
        if step in _WATCHED:
            self._hooks.close()
            if not joined:
                self._compare()
            self._modules.clear()
            self._sums.clear()
        elif step + 1 in _WATCHED and not joined:
            if not _torch.may_be_compiling():
                hook = partial(_note_module, self._modules)
                self._hooks.enter_context(register_module_forward_pre_hook(hook))
            # dpl's loader gives the ranks different samples, and a first few steps may be a trial.
            if step + 1 == _WATCHED[-1] and not self._owner.weight.batch:
                self._watch_gradients()

    def _watch_gradients(self) -> None:
        for number, parameter in enumerate(self._replica.optimized):
            if parameter.requires_grad:
                hook = _adding_to(self._sums, number)
                self._hooks.callback(_torch.hook_gradient(parameter, hook))

    def _compare(self) -> None:
        scheduler = self._owner.scheduler
        ran = [module for each in self._modules.values() if (module := each()) is not None]
        named = _outside_wrapped_models(ran, self._owner)
        sums = [total for _, total in sorted(self._sums.items())]
        gradient = checksums.of_all(sums) if any(total > 0 for total in sums) else None

        def run(comm: Communicator, everyone: Any) -> tuple[Drift | None, bool]:
            has_others = any(flag for flag, _ in everyone)
            drift = compare_replicas(over(comm, scheduler.ranks), named) if has_others else None
            return drift, gradient is not None and {each for _, each in everyone} == {gradient}

        drift, is_same = scheduler.run(Operation(self._header, run, (bool(named), gradient)))
        if drift is not None:
            self._owner.objections.refuse(
                f"a module outside the wrapped model runs in training, and differs between the "
                f"ranks: first in {drift.name}. Wrapping copies only the model that it is given. "
                "Make a teacher or a target network from that model after dpl.DistributedOptimizer"
                ", or build it under one seed, and update it alike on all ranks. If each rank is "
                "meant to have its own, declare that with dpl.local(module).",
                scheduler.rank == 0,
            )
        if is_same:
            warn(_SAME_GRADIENT, scheduler.rank == 0)


def _note_module(seen: dict[int, Any], module: nn.Module, inputs: Any) -> None:
    if not torch.compiler.is_compiling():
        seen[id(module)] = weakref.ref(module)


def _adding_to(sums: dict[int, Tensor], number: int) -> Any:
    @no_compile
    def add(gradient: Tensor | None) -> None:
        if gradient is not None and is_plain(gradient):
            sums[number] = gradient.detach().abs().sum().double() + sums.get(number, 0)

    return add


def _outside_wrapped_models(ran: list[nn.Module], owner: TrainingGroup) -> Named:
    """Names the tensors of these modules that the ranks should share, and nothing else compares."""
    replicas = [stepper.replica for stepper in all_steppers()]
    ran = [each for each in ran if not any(id(each) in r.inventory.modules for r in replicas)]
    if not ran:
        return []
    optimizers = list(training_group(None).models.unwrapped.keys())  # which have their own check
    trained = {id(p) for each in optimizers for p in copying.parameters_of(each)}
    trained.update(id(p) for each in replicas for p in each.parameters)
    # Inside a loader's loop batch norm is synchronized, unless the script has declined that.
    is_local = owner.models.latest is not None and not owner.models.latest.syncs_batch_norm
    skips_statistics = is_local or bool(owner.weight.batch)
    named: Named = []
    kinds: Counter[str] = Counter()
    for root in _outermost(ran):
        inventory, kind = Inventory(root), type(root).__name__
        kinds[kind] += 1
        found = [each for each in inventory.parameters if id(each[1]) not in trained]
        found += [
            (buffer.name, buffer.value)
            for buffer in inventory.buffers
            if buffer.persistent and buffer.value is not None
            if not (buffer.is_norm_statistic and skips_statistics)
            if not any(group.models.has_wrapped(buffer.module) for group in training_groups())
        ]
        whose = f"a {kind}" if kinds[kind] == 1 else f"{kind} number {kinds[kind]}"
        named += [(f"{name} of {whose}", each) for name, each in found if is_plain(each)]
    return named


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Leaves out the modules that lie inside others."""
    roots: list[nn.Module] = []
    inside: set[int] = set()
    for module in modules:
        if id(module) not in inside:
            below = set(map(id, module.modules()))
            roots = [*(each for each in roots if id(each) not in below), module]
            inside |= below
    return roots
