"""Runs a wrapped optimizer's step(): agrees with the other ranks, clips, then updates.

The gradients are usually reduced by then, at the end of backward: see gradients/reducer.py.
step_round.py has the round in which the ranks agree.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import comparing
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train import clipping
from dpl.train.draws.switch import switch
from dpl.train.gradients import embedding_rows, step_norm
from dpl.train.gradients.reducer import Reducer
from dpl.train.gradients.registry import Ownership
from dpl.train.gradients.step_norm import KnownNorm
from dpl.train.group import training_group
from dpl.train.layout_cache import gradients_of
from dpl.train.replicas import copying, local
from dpl.train.replicas.buffers import SharedBuffers, to_copy
from dpl.train.replicas.drift import DriftCheck, is_due
from dpl.train.replicas.replica import Replica
from dpl.train.replicas.sampled_steps import SampledSteps
from dpl.train.step_round import StepRound
from dpl.train.weighting import closures, weights
from dpl.train.weighting.checks import script_factors


class StepSettings(NamedTuple):
    """The arguments of DistributedOptimizer that step() needs."""

    max_grad_norm: float | None
    shard: bool
    shares_buffers: bool
    syncs_batch_norm: bool
    reset_on_mode_change: bool
    loss_reduction: str


class Stepper:
    """Gives one optimizer its distributed step().

    It holds the optimizer weakly, so that dropping that frees its state at once, on all ranks.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        reducer: Reducer,
        ownership: Ownership,
        settings: StepSettings,
    ) -> None:
        self.owner, self.reducer = reducer.owner, reducer
        self.ownership, self.settings = ownership, settings
        self.site, self.ranks = call_site(), self.scheduler.ranks
        self.channel = "step", ownership.own_set.number
        self.replica = Replica(optimizer, model)
        self.drift = DriftCheck(self.replica, self.scheduler.rank == 0, settings.shard)
        self.is_stepping = False
        self.closure_passes: list[Tensor] | None = None  # see weighting/closures.py
        # A Checkpointer's call, made once the ranks have agreed and before any weight changes.
        self.before_update: Callable[[], None] | None = None
        buffers = SharedBuffers(self.replica, settings.shares_buffers, settings.syncs_batch_norm)
        self.round = StepRound(reducer, ownership, self.drift, buffers, self.channel)
        self._sampled = SampledSteps(self.replica, reducer.owner, self.channel)
        self._hooked_revision = 0
        self._model_scanned = False  # backward has rescanned the model, so step() need not
        ownership.own_set.wants_norm = settings.max_grad_norm is not None

    @property
    def optimizer(self) -> Optimizer:
        return self.replica.optimizer

    @property
    def scheduler(self) -> GroupScheduler:
        return self.owner.scheduler

    @property
    def syncs_batch_norm(self) -> bool:
        """Says whether a forward pass may need all ranks."""
        return self.settings.syncs_batch_norm and self.replica.inventory.has_batch_norm

    def attach(self) -> None:
        """Hooks the parameters, and makes the stepper known to its group."""
        self._update_ownership()
        switch.passes_with_draws = 0  # a new optimizer may have a loop of another kind
        self.owner.add_stepper(self)
        self.owner.trainer = threading.current_thread()
        self.owner.note_caught_up()

    def copy_model(self, header: Header, root: int) -> None:
        """Collective: overwrites the parameters, and the buffers that are not each rank's own."""
        replica, shares_buffers = self.replica, self.settings.shares_buffers
        named = replica.everything + to_copy(replica.inventory, shares_buffers)
        parts = [part for name, tensor in named for part in copying.plain_parts(name, tensor)]
        copying.copy_tensors(self.scheduler, header, parts, root)
        for module in replica.inventory.modules.values():
            local.mark_buffers(module, not shares_buffers)

    # One step, from top to bottom.

    def step(
        self, update: Callable[..., Any], closure: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Replaces the optimizer's step(), which it gets as `update`."""

        def whole_batch_closure() -> Any:
            switch.settle()
            result = closures.call(self, closure)
            self._agree_and_clip()
            return closures.whole_batch_loss(self, result)

        if closure is None:
            self._agree_and_clip()
        else:
            switch.begin_update()
        self.is_stepping = True
        try:
            if closure is not None:
                result = update(whole_batch_closure, *args, **kwargs)
            else:
                result = update(None, *args, **kwargs) if args else update(**kwargs)
            self.round.copy_deferred_buffers()
            return result
        finally:
            self.end_update()

    @no_compile
    def _agree_and_clip(self) -> None:
        gradients, factor = self.measure(self.agree())
        if factor is not None:
            clipping.scale_gradients(gradients, factor)

    def agree(self) -> KnownNorm:
        """Collective: leaves the whole batch's gradients, and equal buffers, on every rank."""
        switch.begin_update()
        owner, replica, is_alone = self.owner, self.replica, len(self.ranks) == 1
        if owner.is_joined and self.settings.shard:
            raise self.cannot_join()
        if not is_alone:
            owner.scheduler.refuse_capture("step")
        replica.follow(model_too=not (self._model_scanned or is_alone))
        self._update_ownership()
        weights.begin_step(owner)
        training_group(None).cut_graphs.check(replica.optimized)
        known = KnownNorm(self.ownership.gradients.norm_cache)
        if replica.local and self.settings.max_grad_norm is not None:
            squares = clipping.total_norm(gradients_of(replica.local)) ** 2
            known = known._replace(local_squares=squares)
        self.drift.last_update.steps += 1
        if not is_alone:
            known = self._meet(known)
        elif fault := script_factors.objection([script_factors.take(owner)]):
            owner.objections.refuse(fault)
        if is_due(self.drift.steps):
            owner.objections.read()
        if self.before_update is not None:
            self.before_update()
        if comparing.recorder:
            comparing.recorder.has_gradients(self)
        return known

    def _meet(self, known: KnownNorm) -> KnownNorm:
        """Runs the step's round."""
        owner = self.owner
        owner.trainer = threading.current_thread()
        try:
            agreed: KnownNorm = owner.scheduler.run(self.round.operation(known))
        finally:
            self._model_scanned = False  # only now, as the rank may have shadowed a pass
        owner.note_caught_up()
        owner.objections.raise_deferred()
        if self.replica.inventory.sharded and is_due(self.drift.steps):
            self.drift.compare_shards()
        self._sampled.after_round(self.drift.steps, owner.is_joined)
        return agreed

    def measure(self, known: KnownNorm) -> tuple[clipping.Gradients, Tensor | None]:
        """Sets `grad_norm`. Returns the gradients and the factor that clips them."""
        if (limit := self.settings.max_grad_norm) is None:
            return [], None
        return step_norm.measure(self.replica, self.ownership, known, limit)

    @no_compile
    def end_update(self) -> None:
        self.is_stepping = False
        if comparing.recorder:
            comparing.recorder.has_updated(self)
        switch.settle()
        if len(self.ranks) > 1:  # a world of one compares nothing
            self.drift.last_update.note(self.replica)

    def shadow(self) -> Operation:
        """Builds the part in the others' step of a rank that has finished its join() block."""
        if comparing.recorder:
            comparing.recorder.ran_out_of_data()
        self.follow_parameters()
        if not self.round.owes_buffers:
            self.drift.last_update.steps += 1
            self._sampled.after_round(self.drift.steps, joined=True)
        return self.round.shadow()

    def cannot_join(self) -> DplError:
        return DplError(
            "join() cannot be used with shard=True, as every rank must update its part. If the "
            f"{self.replica.kind} wrapped at {self.site} is no longer in use, `del` it first."
        )

    # Between steps.

    def follow_parameters(self, in_pass: bool = False) -> None:
        """Hooks what is new in the model or the optimizer. It does not communicate."""
        self.replica.follow()
        self._update_ownership()
        self._model_scanned = in_pass

    def look_for_lost_hooks(self) -> None:
        """Notices that all trained parameters have been replaced, as no hook is left to do so."""
        if self.replica.groups_have_changed() or self.replica.inventory.first_is_outdated():
            self.follow_parameters()

    def _update_ownership(self) -> None:
        replica = self.replica
        if self._hooked_revision != replica.revision and len(self.ranks) > 1:
            embeddings = embedding_rows.ids_in(replica.model)
            self.reducer.sets.update(
                self.ownership, replica.optimized, replica.parameters, embeddings
            )
            self._hooked_revision = replica.revision

    def rounds_by_stage(self) -> bool:
        """Says if the stages of a pipeline may round the coming update differently."""
        return self.settings.shard or (len(self.ranks) > 1 and self.ownership.gradients.is_local)
