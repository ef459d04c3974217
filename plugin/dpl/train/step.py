"""Runs a wrapped optimizer's step(): agrees with the other ranks, clips, then updates.

The gradients are usually reduced by then, at the end of backward: see gradients/reducer.py.

The ranks agree in one round of the engine, in which each gives an `Announcement`. In an ordinary
step all are equal, and the only work is to copy the buffers. Otherwise the round also copies new
parameters, reduces the gradients that backward left local, or finds that the replicas have drifted
apart. What to do follows from the announcements alone, so all ranks do the same.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch, comparing, tracing
from dpl.comm import world
from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train import clipping
from dpl.train.draws.switch import switch
from dpl.train.fsdp.model import Reduced, reductions_differ
from dpl.train.gradients import embedding_rows, late, step_norm
from dpl.train.gradients.reducer import Reducer
from dpl.train.gradients.registry import Claim
from dpl.train.gradients.state import Join, LastPass
from dpl.train.gradients.step_norm import KnownNorm
from dpl.train.group import training_group
from dpl.train.layout_cache import gradients_of
from dpl.train.replicas import unwrapped
from dpl.train.replicas.buffers import BufferSummary, SharedBuffers
from dpl.train.replicas.comparison import Gather, over
from dpl.train.replicas.drift import DriftCheck, Evidence, is_due
from dpl.train.replicas.replica import Replica
from dpl.train.replicas.sampled_steps import SampledSteps
from dpl.train.weighting import weights

_ATTRIBUTE = "_dpl_stepper"
_NO_BUFFERS = BufferSummary()


class StepSettings(NamedTuple):
    """The arguments of DistributedOptimizer that step() needs."""

    max_grad_norm: float | None
    shard: bool
    shares_buffers: bool
    syncs_batch_norm: bool
    reset_on_mode_change: bool
    loss_reduction: str


class Announcement(NamedTuple):
    """What a rank tells the others at step()."""

    evidence: Evidence = Evidence()
    buffers: BufferSummary = _NO_BUFFERS
    owed: late.Owed = ()
    unwrapped_optimizers: tuple[unwrapped.Key, ...] = ()
    has_changed: bool = False  # its parameters are not those of the last step
    has_data: bool = False
    norm_known: bool = False
    has_local_norm: bool = False  # local parameters count in `max_grad_norm`
    defers_buffers: bool = False  # the script has step hooks, which must see this rank's own
    fsdp_reductions: tuple[Reduced, ...] = ()
    joined: bool = False  # it has finished its join() block, and only shadows this step

    @property
    def is_ordinary(self) -> bool:
        return not (self.has_changed or self.owed or self.unwrapped_optimizers)


def stepper_of(optimizer: Optimizer) -> "Stepper | None":
    stepper: Stepper | None = vars(optimizer).get(_ATTRIBUTE)
    return stepper


class Stepper:
    """Gives one optimizer its distributed step().

    It holds the optimizer weakly, so that dropping that frees its state at once, on all ranks.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        reducer: Reducer,
        claim: Claim,
        settings: StepSettings,
    ) -> None:
        self.reducer, self.claim, self.settings = reducer, claim, settings
        self.site, self.ranks = call_site(), self.scheduler.ranks
        self.channel = "step", claim.own_set.number
        self.replica = Replica(optimizer, model)
        self.drift = DriftCheck(self.replica, self.scheduler.rank == 0, settings.shard)
        self.loss_reduction = settings.loss_reduction
        self.is_stepping = False
        # A Checkpointer's call, made once the ranks have agreed and before any weight changes.
        self.before_update: Callable[[], None] | None = None
        self._header = Header(self.channel, "step")
        self._buffers: SharedBuffers | None = None
        if settings.shares_buffers:
            self._buffers = SharedBuffers(self.replica, settings.syncs_batch_norm)
        self._buffers_header = Header(self.channel, "step", (("part", "copying the buffers"),))
        self._owes_buffers = False  # a second round copies them, after the update
        self._sampled = SampledSteps(self.replica, reducer.owner, self.channel)
        self._clipping_check = late.ClippingCheck()
        self._claimed_revision = 0
        self._model_scanned = False  # backward has rescanned the model, so step() need not
        claim.own_set.wants_norm = settings.max_grad_norm is not None

    @property
    def optimizer(self) -> Optimizer:
        return self.replica.optimizer

    @property
    def scheduler(self) -> GroupScheduler:
        return self.reducer.scheduler

    @property
    def syncs_batch_norm(self) -> bool:
        """Says whether a forward pass may need all ranks."""
        return self.settings.syncs_batch_norm and self.replica.inventory.has_batch_norm

    def attach(self) -> None:
        """Hooks the parameters, and makes the stepper known to its group and its optimizer."""
        self._update_claim()
        switch.passes_with_draws = 0  # a new optimizer may have a loop of another kind
        self.reducer.steppers[self.channel] = vars(self.optimizer)[_ATTRIBUTE] = self

    # One step, from top to bottom.

    def step(
        self, update: Callable[..., Any], closure: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Replaces the optimizer's step(), which it gets as `update`."""

        def whole_batch_closure() -> Any:
            switch.settle()
            loss = closure()
            self._agree_and_clip()
            return self.whole_batch_loss(loss)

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
            self.copy_deferred_buffers()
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
        replica, is_alone = self.replica, len(self.ranks) == 1
        joined = self.reducer.state.join is not Join.OFF
        if joined and self.settings.shard:
            raise self.cannot_join()
        if not is_alone:
            self.scheduler.refuse_capture("step")
        replica.follow(model_too=not (self._model_scanned or is_alone))
        self._update_claim()
        weights.begin_step(self.reducer.group, joined)
        training_group(None).cut_graphs.check(replica.optimized)
        known = KnownNorm(self.claim.gradients.norm_cache)
        if replica.local and self.settings.max_grad_norm is not None:
            squares = clipping.total_norm(gradients_of(replica.local)) ** 2
            known = known._replace(local_squares=squares)
        self.drift.last_update.steps += 1
        if not is_alone:
            known = self._meet(known)
        if is_due(self.drift.steps):
            self.reducer.owner.objections.read()
        if self.before_update is not None:
            self.before_update()
        if comparing.recorder:
            comparing.recorder.has_gradients(self)
        return known

    def _meet(self, known: KnownNorm) -> KnownNorm:
        """Runs the step's round."""
        reducer = self.reducer
        reducer.state.begin_step()
        try:
            operation = _StepOperation(self, self._announce(known), known)
            agreed: KnownNorm = self.scheduler.run(operation)
        finally:
            reducer.state.end_wait()
            self._model_scanned = False  # only now, as the rank may have shadowed a pass
        reducer.state.caught_up(reducer.owner.weight.own)
        if reducer.warnings:
            reducer.give_warnings()
        if self.replica.inventory.sharded and is_due(self.drift.steps):
            self.drift.compare_shards()
        self._sampled.after_round(self.drift.steps, reducer.state.join is not Join.OFF)
        return agreed

    def _announce(self, known: KnownNorm) -> Announcement:
        # This comes first, since reading the gradients may drop the cache's marks.
        norm_known = known.cache is not None and known.cache.release()
        owed, evidence = self._owed(), self.drift.evidence()
        buffers = self._summarize_buffers(evidence.thorough)
        defers = bool(buffers.form) and _torch.may_have_step_hooks(
            self.optimizer, tracing.observers
        )
        models = self.reducer.owner.fsdp_models if self.replica.inventory.sharded else ()
        return Announcement(
            evidence,
            _NO_BUFFERS if defers else buffers,
            owed,
            unwrapped.keys() if is_due(self.drift.steps) else (),
            self.replica.has_changed,
            self.reducer.owner.weight.own > 0,
            norm_known,
            known.local_squares is not None,
            defers,
            tuple(
                each
                for model in sorted(models, key=attrgetter("number"))
                for each in model.take_reductions()
            ),
        )

    def _owed(self) -> late.Owed:
        """Lists the gradient sets that backward has left unreduced on this rank."""
        own = self.claim.gradients
        # In a hook, the gradient may be newer than the state: dpl's own hook may not have run yet.
        no_pass = not own.state.reduced_since_step or _torch.current_task() != -1
        assigned = no_pass and late.has_gradients(own)
        owed: late.Owed = ()
        for gradients in self.claim.sets:
            state = gradients.state
            if state.is_local:
                owed += ((gradients.number, late.kind_of_local(gradients)),)
            elif (
                state.in_pass or state.has_unreduced or (assigned and late.has_gradients(gradients))
            ):
                owed += ((gradients.number, late.UNREDUCED),)
        return owed

    def _summarize_buffers(self, thoroughly: bool) -> BufferSummary:
        return _NO_BUFFERS if self._buffers is None else self._buffers.summarize(thoroughly)

    def settle(
        self, comm: Communicator, everyone: AllMetadata, known: KnownNorm, site: Callable[[], str]
    ) -> KnownNorm:
        """Makes the ranks' parameters, gradients and buffers equal, inside the step's round."""
        self.reducer.pass_check.note_step()
        try:
            first: Announcement = next(iter(everyone))
            self._owes_buffers = any([each.defers_buffers for each in everyone])
            if len(everyone) > 1 or not first.is_ordinary:
                active = {each: ranks for each, ranks in everyone.items() if not each.joined}
                self._settle_differences(comm, everyone, active, site())
                norm_known = all(each.norm_known and not each.owed for each in active)
                has_local_norm = any(each.has_local_norm for each in active)
            else:
                if self._buffers is not None and not self._owes_buffers:
                    self._buffers.broadcast(comm, 0, is_ordinary=True)
                norm_known, has_local_norm = first.norm_known, first.has_local_norm
            squares = _sum_over_ranks(comm, known.local_squares) if has_local_norm else None
            return KnownNorm(known.cache if norm_known else None, squares)
        finally:
            self.claim.gradients.end_step()

    def measure(self, known: KnownNorm) -> tuple[clipping.Gradients, Tensor | None]:
        """Sets `grad_norm`. Returns the gradients and the factor that clips them."""
        if (limit := self.settings.max_grad_norm) is None:
            return [], None
        return step_norm.measure(self.replica, self.claim, known, limit)

    @no_compile
    def copy_deferred_buffers(self) -> None:
        """Collective, if the step's round has left the buffers to the script's step hooks."""
        if self._owes_buffers:
            buffers = self._summarize_buffers(is_due(self.drift.steps))
            has_data = self.reducer.owner.weight.own > 0
            self.scheduler.run(
                self._copying_buffers(Announcement(buffers=buffers, has_data=has_data))
            )
            self.reducer.give_warnings()

    def _copying_buffers(self, announcement: Announcement) -> Operation:
        def run(comm: Communicator, everyone: AllMetadata) -> None:
            self._owes_buffers = False
            active = {each: ranks for each, ranks in everyone.items() if not each.joined}
            self._settle_buffers(comm, everyone, active)

        return Operation(self._buffers_header, run, announcement)

    def whole_batch_loss(self, loss: Any) -> Any:
        return loss if loss is None else weights.closure_loss(loss, self.reducer.group)

    @no_compile
    def end_update(self) -> None:
        self.is_stepping = False
        if comparing.recorder:
            comparing.recorder.has_updated(self)
        switch.settle()
        if len(self.ranks) > 1:  # a world of one compares nothing
            self.drift.last_update.note(self.replica)

    # The round of a step that is not ordinary. `active` lacks the ranks that only shadow it.

    def _settle_differences(
        self, comm: Communicator, everyone: AllMetadata, active: AllMetadata, site: str
    ) -> None:
        gather, takes_part = over(comm, self.ranks), _is_among(comm, active)
        when = f"before step {self.drift.steps} at {site}"
        refuse = partial(self._refuse_later, comm, active)
        if len({each.fsdp_reductions for each in active}) > 1:
            raise reductions_differ(
                {
                    self.ranks[r]: each.fsdp_reductions
                    for each, ranks in active.items()
                    for r in ranks
                }
            )
        if any(each.has_changed for each in active):
            refuse(self.replica.synchronize(comm, self.ranks))
        refuse(self._compare_evidence(gather, active, when, takes_part))
        refuse(
            unwrapped.compare(gather, [each.unwrapped_optimizers for each in active], takes_part)
        )
        if any(each.owed for each in active):
            owed = [(each.owed, ranks) for each, ranks in active.items()]
            refuse(late.reduce_owed(self.reducer, comm, owed, site, self._clipping_check))
        elif len({each.evidence.gradients for each in active}) > 1:
            self.drift.compare_gradients(gather, when, takes_part)
        if not self._owes_buffers:
            self._settle_buffers(comm, everyone, active)

    def _settle_buffers(
        self, comm: Communicator, everyone: AllMetadata, active: AllMetadata
    ) -> None:
        gather, refuse = over(comm, self.ranks), partial(self._refuse_later, comm, active)
        if (buffers := self._buffers) is not None:
            if len({each.buffers.form for each in everyone}) > 1:
                raise buffers.forms_differ(gather)
            with_data = {each: ranks for each, ranks in active.items() if each.has_data}
            if len({each.buffers for each in with_data}) > 1:
                refuse(buffers.find_losses(gather, _is_among(comm, with_data)))
            buffers.broadcast(comm, _lowest_rank(with_data or active))

    def _compare_evidence(
        self, gather: Gather, active: AllMetadata, when: str, takes_part: bool
    ) -> str | None:
        by_rank = {self.ranks[r]: each.evidence for each, ranks in active.items() for r in ranks}
        return self.drift.compare(gather, by_rank, when, takes_part)

    def _refuse_later(self, comm: Communicator, active: AllMetadata, fault: str | None) -> None:
        """An error inside the round would break the group, so the reducer raises it afterwards."""
        if fault is not None and _is_among(comm, active):
            self.reducer.warnings.append((fault, comm.rank == _lowest_rank(active)))

    def shadow(self) -> Operation:
        """Builds the part in the others' step of a rank that has finished its join() block."""
        if comparing.recorder:
            comparing.recorder.ran_out_of_data()
        self.follow_parameters()
        announcement = Announcement(buffers=self._summarize_buffers(False), joined=True)
        if self._owes_buffers:
            return self._copying_buffers(announcement)
        self.drift.last_update.steps += 1
        self._sampled.after_round(self.drift.steps, joined=True)
        return _StepOperation(self, announcement, KnownNorm())

    def cannot_join(self) -> DplError:
        return DplError(
            "join() cannot be used with shard=True, as every rank must update its part. If the "
            f"{self.replica.kind} wrapped at {self.site} is no longer in use, `del` it first."
        )

    # Between steps.

    def follow_parameters(self, in_pass: bool = False) -> None:
        """Hooks what is new in the model or the optimizer. It does not communicate."""
        self.replica.follow()
        self._update_claim()
        self._model_scanned = in_pass

    @no_compile
    def look_for_lost_hooks(self) -> None:
        """Notices that all parameters have been replaced, since no hook is left to do so."""
        if self.replica.inventory.first_is_outdated():
            self.follow_parameters()

    def _update_claim(self) -> None:
        replica = self.replica
        if self._claimed_revision != replica.revision and len(self.ranks) > 1:
            embeddings = embedding_rows.ids_in(replica.model)
            self.reducer.sets.update(self.claim, replica.optimized, replica.parameters, embeddings)
            self._claimed_revision = replica.revision

    def copy_new_parameters(self, header: Header) -> None:
        """Collective: gives the parameters that are new the first rank's values."""

        def run(comm: Communicator, everyone: AllMetadata) -> None:
            self._refuse_later(comm, everyone, self.replica.synchronize(comm, self.ranks))

        self.scheduler.run(Operation(header, run))
        self.reducer.give_warnings()

    def verify(self) -> None:
        """Collective: raises MismatchError if the replicas have drifted apart."""
        self.replica.follow()
        when = f"at {call_site()}"

        def run(comm: Communicator, everyone: AllMetadata) -> None:
            fault = self._compare_evidence(over(comm, self.ranks), everyone, when, True)
            self._refuse_later(comm, everyone, fault)

        announcement = Announcement(self.drift.evidence(of_weights=True))
        self.scheduler.run(Operation(Header(self.channel, "verify replicas"), run, announcement))
        self.reducer.give_warnings()

    def rounds_by_stage(self) -> bool:
        """Says if the stages of a pipeline may round the coming update differently."""
        return self.settings.shard or (len(self.ranks) > 1 and self.claim.gradients.state.is_local)


class _StepOperation(Operation):
    """Makes its announcement anew for each round, since the rank may shadow a pass as it waits."""

    def __init__(self, stepper: Stepper, announcement: Announcement, known: KnownNorm) -> None:
        self.header = stepper._header
        self._stepper, self._announcement, self._known = stepper, announcement, known
        moves_tensors = announcement.buffers.needs_copy or announcement.has_local_norm
        self.on_host_if_equal = announcement.is_ordinary and not moves_tensors

    @property
    def metadata(self) -> Announcement:  # type: ignore[override]
        announcement = self._announcement
        shadowed = {
            gradients.number: late.SHADOWED
            for gradients in self._stepper.claim.sets
            if gradients.state.last_pass is LastPass.SHADOWED
        }
        if announcement.joined or not shadowed:
            return announcement
        owed = tuple((dict(announcement.owed) | shadowed).items())
        return announcement._replace(owed=owed, has_data=False)

    def run(self, comm: Communicator, all_metadata: AllMetadata) -> KnownNorm:
        # The engine notes the line of each operation that another thread may come to run.
        return self._stepper.settle(
            comm, all_metadata, self._known, lambda: self.site or call_site()
        )


def _lowest_rank(announced: AllMetadata) -> int:
    return min(map(min, announced.values()))


def _is_among(comm: Communicator, announced: AllMetadata) -> bool:
    return any(comm.rank in ranks for ranks in announced.values())


def _sum_over_ranks(comm: Communicator, squares: Tensor | None) -> Tensor:
    total = torch.zeros(1, dtype=torch.float64, device=world.device())
    if squares is not None:
        total.copy_(squares, non_blocking=not total.is_cpu)
    comm.allreduce([total], Reduction())
    return total[0]
