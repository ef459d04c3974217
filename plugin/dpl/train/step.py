"""Runs a wrapped optimizer's step(): agrees with the other ranks, clips, then updates.

The gradients are usually reduced by then, at the end of backward: see gradients/reducer.py.
"""

import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train import clipping, dtensors, layout_cache, weights
from dpl.train.fsdp import replicas as fsdp_replicas
from dpl.train.gradients import embedding_rows
from dpl.train.gradients.reducer import Reducer
from dpl.train.gradients.registry import Claim
from dpl.train.gradients.state import Join
from dpl.train.group import training_group
from dpl.train.replicas import at_exit, buffers, copying
from dpl.train.replicas.drift import DriftCheck, is_due
from dpl.train.replicas.replica import Replica
from dpl.train.seams import SplitModel
from dpl.train.step_round import Agreed, StepRound

_steppers: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[Stepper]]"
_steppers = weakref.WeakKeyDictionary()


def stepper_of(optimizer: Optimizer) -> "Stepper | None":
    return found() if (found := _steppers.get(optimizer)) else None


class Stepper:
    """Gives one optimizer its distributed step(), no_sync() and add_param_group().

    It holds the optimizer weakly, so that dropping that frees its state at once, on all ranks.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        reducer: Reducer,
        claim: Claim,
        max_grad_norm: float | None,
        share_buffers: bool,
        sharded: bool,
    ) -> None:
        self.replica, self._reducer, self.claim = Replica(optimizer, model), reducer, claim
        self.max_grad_norm, self._sharded = max_grad_norm, sharded
        self._share_buffers, self._site = share_buffers, call_site()
        self.ranks = self.scheduler.ranks  # known after dpl.shutdown() too
        self.channel = "step", claim.own_set.number
        self.drift = DriftCheck(self.replica, self.scheduler.rank == 0, sharded)
        self.round = StepRound(self.channel, reducer, claim, self.drift, share_buffers)
        self.is_stepping = False
        self.before_update: list[Callable[[], None]] = []  # called once the ranks have agreed
        self._claimed = 0  # the revision of the replica that `claim` holds
        self._model_followed = False  # by a pass since the last step, which saves that the work
        claim.own_set.wants_norm = max_grad_norm is not None

    @property
    def optimizer(self) -> Optimizer:
        return self.replica.optimizer

    @property
    def scheduler(self) -> GroupScheduler:
        return self._reducer.scheduler

    def start(self, header: Header, settings: tuple[tuple[str, Any], ...]) -> None:
        """Collective: gives all ranks rank 0's model and optimizer, and hooks the parameters."""
        scheduler, replica = self.scheduler, self.replica
        if scheduler.size > 1:
            replica.refuse_unreadable()
            # The models first: a difference there explains most differences in the settings.
            self._copy_model(header, 0)
            fsdp_replicas.copy_first(self.replica.inventory.sharded)
            replica.has_copied_all()
            self._synchronize(header._replace(details=settings))
            copying.copy_optimizer(scheduler, header, self.optimizer, 0)
            self.drift.last_update.note(replica)
            at_exit.watch(self.optimizer, self.drift.last_update, scheduler, self.channel[1])
        self._update_claim()
        self._reducer.add_stepper(self.channel, self)
        _steppers[self.optimizer] = weakref.ref(self)

    def _copy_model(self, header: Header, root: int) -> None:
        named = self.replica.everything + buffers.to_copy(
            self.replica.inventory, self._share_buffers
        )
        parts = [part for name, tensor in named for part in copying.plain_parts(name, tensor)]
        copying.copy_tensors(self.scheduler, header, parts, root)
        buffers.note_copied(self.replica.inventory, self._share_buffers)

    def _synchronize(self, header: Header) -> None:
        run = Operation(header, lambda comm, _: self.round.synchronize(comm, comm.rank == 0))
        self.scheduler.run(run)
        self._reducer.give_warnings()

    # Following the parameters.

    def follow_parameters(self, in_pass: bool = False) -> None:
        """Hooks what is new in the model or the optimizer. It does not communicate."""
        self.replica.follow()
        self._update_claim()
        self._model_followed = in_pass

    @no_compile
    def look_for_lost_hooks(self) -> None:
        """With no hook left, nothing would notice the next pass. It costs next to nothing."""
        if self.replica.inventory.first_is_outdated():
            self.follow_parameters()

    def adopt_new_parameters(self) -> None:
        """Collective: hooks the new parameters, and gives them rank 0's values."""
        self.follow_parameters()
        if self.scheduler.size > 1:
            self._synchronize(Header(self.channel, "add_param_group"))

    def _update_claim(self) -> None:
        replica = self.replica
        if self._claimed != replica.revision and self.scheduler.size > 1:
            embeddings = embedding_rows.ids_in(replica.model)
            self._reducer.sets.update(self.claim, replica.optimized, replica.parameters, embeddings)
            self._claimed = replica.revision

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside do not communicate; the next one outside reduces them all."""
        return self.claim.no_sync()

    # Stepping.

    def step(
        self, update: Callable[..., Any], closure: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Replaces the optimizer's step(), which it gets as `update`."""

        def whole_batch_closure() -> Any:
            loss = closure()
            self._agree_and_clip()
            return self.whole_batch_loss(loss)

        if closure is None:
            self._agree_and_clip()
        self.is_stepping = True
        try:
            if closure is not None:
                return update(whole_batch_closure, *args, **kwargs)
            return update(None, *args, **kwargs) if args else update(**kwargs)
        finally:
            self.end_update()

    @no_compile
    def end_update(self) -> None:
        self.is_stepping = False
        if self._claimed:  # a world of one compares nothing
            self.drift.last_update.note(self.replica)

    def whole_batch_loss(self, loss: Any) -> Any:
        return loss if loss is None else weights.closure_loss(loss, self._reducer.group)

    @no_compile
    def _agree_and_clip(self) -> None:
        gradients, factor = self.measure(self.agree())
        if factor is not None:
            clipping.scale_gradients(gradients, factor)

    def agree(self) -> Agreed:
        """Leaves the whole batch's gradients on every rank. Returns what is known of their norm."""
        replica = self.replica
        if self._sharded and self._reducer.state.join is not Join.OFF:
            raise self._cannot_join()
        if self.scheduler.size > 1:
            self.scheduler.refuse_capture("step")
        replica.follow(model_too=not self._model_followed and self.scheduler.size > 1)
        self._update_claim()
        weights.begin_step(self._reducer.group, joined=self._reducer.state.join is not Join.OFF)
        training_group(None).cut_graphs.check(replica.optimized)
        local_squares = None
        if replica.local and self.max_grad_norm is not None:
            local_squares = clipping.total_norm(_gradients(replica.local)) ** 2
        try:
            agreed = self.round.run(local_squares)
        finally:
            self._model_followed = False  # only now, as the rank may have shadowed a pass
        if replica.inventory.sharded and self.scheduler.size > 1 and is_due(self.drift.steps):
            fsdp_replicas.compare(replica.inventory.sharded)
        for listener in self.before_update:
            listener()
        return agreed

    def measure(self, agreed: Agreed) -> tuple[list[Tensor], Tensor | None]:
        """Sets `grad_norm`. Returns the gradients and the factor that clips them."""
        if self.max_grad_norm is None:
            return [], None
        optimizer, model, known = self.optimizer, self.replica.model, agreed.cache
        parameters = self.replica.optimized
        gradients = rest = _gradients(parameters)
        split = model if isinstance(model, SplitModel) else None
        skipped = set(map(id, split._counted_elsewhere())) if split is not None else set()
        squares = 0.0
        if known is not None and known.parameters:
            covered = set(map(id, known.parameters))
            if covered.issubset(self.claim.own) and covered.isdisjoint(skipped):
                skipped, squares = skipped | covered, known.squares
        if skipped:
            rest = _gradients([p for p in parameters if id(p) not in skipped])
        if agreed.local_squares is not None:
            rest = [*rest, agreed.local_squares.sqrt()]
            gradients = gradients + _gradients(self.replica.local)
        if sharded := _gradients(self.replica.shards):
            rest = rest + clipping.norms_of_shards(sharded)
            gradients = gradients + list(map(dtensors.shard_of, sharded))
        group = split.stage_group if split is not None else None
        norm = clipping.total_norm(rest, group=group, known_squares=squares)
        # GradScaler leaves it to a fused optimizer to unscale the gradients.
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            norm = norm / scale.to(norm.device).reshape(())
        optimizer.grad_norm = clipping.reported(norm, gradients)  # type: ignore[attr-defined]
        unbounded = self.max_grad_norm == math.inf
        return gradients, None if unbounded else clipping.clip_factor(norm, self.max_grad_norm)

    def verify(self) -> None:
        """Collective: raises MismatchError if the replicas have drifted apart."""
        self.replica.follow()
        self.round.verify()

    def rounds_by_stage(self) -> bool:
        """Says if stages may round this step apart: each has its own shards and late reduction."""
        return self._sharded or (self.scheduler.size > 1 and self.claim.gradients.state.is_local)

    # For join(): see `Wrapped` in gradients/reducer.py.

    def check_can_join(self) -> None:
        if self.replica.inventory.sharded:
            raise DplError(
                "join() cannot be used with fully_shard, as every rank must make every pass. Use "
                "dpl.DataLoader(split=False), which gives filler to a rank that has run out."
            )
        # An optimizer whose parameters a later one has taken over is unlikely to step again.
        if self._sharded and self.claim.gradients is self.claim.own_set:
            raise self._cannot_join()
        if any(gradients.state.is_local for gradients in self.claim.sets):
            raise DplError("join() cannot begin between passes under no_sync() and their step")

    def _cannot_join(self) -> DplError:
        return DplError(
            "join() cannot be used with shard=True, as every rank must update its part. If the "
            f"{self.replica.kind} wrapped at {self._site} is no longer in use, `del` it first."
        )

    def shadow(self) -> Operation:
        self.follow_parameters()
        return self.round.shadow()

    def broadcast_from(self, root: int) -> None:
        if self._sharded:
            return
        scheduler, header = self.scheduler, Header(self.channel, "join")
        self.follow_parameters()
        self._copy_model(header, root)
        copying.copy_optimizer(scheduler, header, self.optimizer, root)

        def copy_gradients(comm: Communicator, _: object) -> None:
            for gradients in self.claim.sets:
                gradients.broadcast_from(comm, root)

        scheduler.run(Operation(header, copy_gradients))
        self.end_update()


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [g for g in layout_cache.gradients_of(parameters) if g is not None]
