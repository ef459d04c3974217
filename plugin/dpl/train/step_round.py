"""Has the ranks agree before an update, in one round of the engine.

Each rank gives an `Announcement`. In an ordinary step all are equal, and the only work is to copy
the buffers. Otherwise the round also copies new parameters, reduces the gradients that backward
left local, or finds that the replicas have drifted apart.
What to do follows from the announcements alone, so all ranks do the same.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.no_compile import no_compile
from dpl.train.fsdp.model import Reduced, reductions_differ, take_reductions
from dpl.train.gradients import late
from dpl.train.gradients.reducer import Reducer
from dpl.train.gradients.registry import Ownership
from dpl.train.gradients.step_norm import KnownNorm
from dpl.train.replicas import unwrapped
from dpl.train.replicas.buffers import BufferSummary, SharedBuffers
from dpl.train.replicas.comparison import Gather, over
from dpl.train.replicas.drift import DriftCheck, Evidence, is_due
from dpl.train.weighting.checks import script_factors

_NO_BUFFERS = BufferSummary()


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
    loss_factors: script_factors.Notes = ()
    joined: bool = False  # it has finished its join() block, and only shadows this step

    @property
    def is_ordinary(self) -> bool:
        return not (self.has_changed or self.owed or self.unwrapped_optimizers or self.loss_factors)


class StepRound:
    """Belongs to one wrapped optimizer."""

    def __init__(
        self,
        reducer: Reducer,
        ownership: Ownership,
        drift: DriftCheck,
        buffers: SharedBuffers,
        channel: Hashable,
    ) -> None:
        self.owner, self.reducer, self.ownership = reducer.owner, reducer, ownership
        self.drift, self.replica = drift, drift.replica
        self.ranks, self.channel, self._buffers = reducer.owner.scheduler.ranks, channel, buffers
        self.header = Header(channel, "step")
        self._buffers_header = Header(channel, "step", (("part", "copying the buffers"),))
        self.owes_buffers = False  # a second round copies them, after the update
        self._had_data = False  # as announced in the first of those two rounds
        self._clipping_check = late.ClippingCheck()

    def operation(self, known: KnownNorm) -> Operation:
        return _StepOperation(self, self._announce(known), known)

    def shadow(self) -> Operation:
        announcement = Announcement(buffers=self._buffers.summarize(False), joined=True)
        if self.owes_buffers:
            return self._copying_buffers(announcement)
        return _StepOperation(self, announcement, KnownNorm())

    def _announce(self, known: KnownNorm) -> Announcement:
        # This comes first, since reading the gradients may drop the cache's marks.
        norm_known = known.cache is not None and known.cache.release()
        owed, evidence = self._owed(), self.drift.evidence()
        buffers = self._buffers.summarize(evidence.thorough)
        inventory = self.replica.inventory
        defers = bool(buffers.form) and _torch.may_have_step_hooks(self.replica.optimizer)
        return Announcement(
            evidence,
            _NO_BUFFERS if defers else buffers,
            owed,
            unwrapped.keys() if is_due(self.drift.steps) else (),
            self.replica.has_changed,
            self.owner.weight.own > 0,
            norm_known,
            known.local_squares is not None,
            defers,
            take_reductions(self.owner, inventory.modules) if inventory.sharded else (),
            script_factors.take(self.owner),
        )

    def _owed(self) -> late.Owed:
        """Lists the gradient sets that backward has left unreduced on this rank."""
        own = self.ownership.gradients
        # In a hook, the gradient may be newer than the state: dpl's own hook may not have run yet.
        no_pass = not own.reduced_since_step or _torch.current_task() != -1
        assigned = no_pass and late.has_gradients(own)
        owed: late.Owed = ()
        for gradients in self.ownership.sets:
            if gradients.is_local:
                owed += ((gradients.number, late.kind_of_local(gradients)),)
            elif (
                gradients.in_pass
                or gradients.has_unreduced
                or (assigned and late.has_gradients(gradients))
            ):
                owed += ((gradients.number, late.UNREDUCED),)
        return owed

    def settle(
        self, comm: Communicator, everyone: AllMetadata, known: KnownNorm, site: Callable[[], str]
    ) -> KnownNorm:
        """Makes the ranks' parameters, gradients and buffers equal, inside the step's round."""
        self.reducer.pass_check.note_step()
        try:
            first: Announcement = next(iter(everyone))
            self.owes_buffers = any([each.defers_buffers for each in everyone])
            if self.owes_buffers:
                self._had_data = _is_among(comm, {a: r for a, r in everyone.items() if a.has_data})
            if len(everyone) > 1 or not first.is_ordinary:
                active = {each: ranks for each, ranks in everyone.items() if not each.joined}
                self._settle_differences(comm, everyone, active, site())
                norm_known = all(each.norm_known and not each.owed for each in active)
                has_local_norm = any(each.has_local_norm for each in active)
            else:
                if not self.owes_buffers:
                    self._buffers.broadcast(comm, 0, is_ordinary=True)
                norm_known, has_local_norm = first.norm_known, first.has_local_norm
            squares = _sum_over_ranks(comm, known.local_squares) if has_local_norm else None
            return KnownNorm(known.cache if norm_known else None, squares)
        finally:
            self.ownership.gradients.end_step()

    @no_compile
    def copy_deferred_buffers(self) -> None:
        """Collective, if the step's round has left the buffers to the script's step hooks."""
        if self.owes_buffers:
            buffers = self._buffers.summarize(is_due(self.drift.steps))
            announcement = Announcement(buffers=buffers, has_data=self._had_data)
            self.owner.scheduler.run(self._copying_buffers(announcement))
            self.owner.objections.raise_deferred()

    def _copying_buffers(self, announcement: Announcement) -> Operation:
        def run(comm: Communicator, everyone: AllMetadata) -> None:
            self.owes_buffers = False
            active = {each: ranks for each, ranks in everyone.items() if not each.joined}
            self._settle_buffers(comm, everyone, active)

        return Operation(self._buffers_header, run, announcement)

    # The round of a step that is not ordinary. `active` lacks the ranks that only shadow it.

    def _settle_differences(
        self, comm: Communicator, everyone: AllMetadata, active: AllMetadata, site: str
    ) -> None:
        gather, takes_part = over(comm, self.ranks), _is_among(comm, active)
        when = f"before step {self.drift.steps} at {site}"
        refuse = partial(self._refuse_later, comm, active)
        if len({each.fsdp_reductions for each in active}) > 1:
            raise reductions_differ({r: a.fsdp_reductions for r, a in self._by_rank(active)})
        if any(each.has_changed for each in active):
            refuse(self.replica.synchronize(comm, self.ranks))
        refuse(self._compare_evidence(gather, active, when, takes_part))
        refuse(
            unwrapped.compare(gather, [each.unwrapped_optimizers for each in active], takes_part)
        )
        refuse(script_factors.objection(each.loss_factors for each in active))
        if any(each.owed for each in active):
            owed = [(each.owed, ranks) for each, ranks in active.items()]
            refuse(late.reduce_owed(self.reducer, comm, owed, site, self._clipping_check))
        elif len({each.evidence.gradients for each in active}) > 1:
            self.drift.compare_gradients(gather, when, takes_part)
        if not self.owes_buffers:
            self._settle_buffers(comm, everyone, active)

    def _settle_buffers(
        self, comm: Communicator, everyone: AllMetadata, active: AllMetadata
    ) -> None:
        gather, refuse = over(comm, self.ranks), partial(self._refuse_later, comm, active)
        if len({each.buffers.form for each in everyone}) > 1:
            raise self._buffers.forms_differ(gather)
        with_data = {each: ranks for each, ranks in active.items() if each.has_data}
        if len({each.buffers for each in with_data}) > 1:
            refuse(self._buffers.find_losses(gather, _is_among(comm, with_data)))
        self._buffers.broadcast(comm, _lowest_rank(with_data or active))

    def _compare_evidence(
        self, gather: Gather, active: AllMetadata, when: str, takes_part: bool
    ) -> str | None:
        by_rank = {rank: each.evidence for rank, each in self._by_rank(active)}
        return self.drift.compare(gather, by_rank, when, takes_part)

    def _by_rank(self, announced: AllMetadata) -> list[tuple[int, Announcement]]:
        return [(self.ranks[rank], each) for each, ranks in announced.items() for rank in ranks]

    def _refuse_later(self, comm: Communicator, active: AllMetadata, fault: str | None) -> None:
        if fault is not None and _is_among(comm, active):
            self.owner.objections.refuse_after_round(fault, comm.rank == _lowest_rank(active))

    # Outside step().

    def copy_new_parameters(self, header: Header) -> None:
        """Collective: gives the parameters that are new the first rank's values."""

        def run(comm: Communicator, everyone: AllMetadata) -> None:
            self._refuse_later(comm, everyone, self.replica.synchronize(comm, self.ranks))

        self.owner.scheduler.run(Operation(header, run))
        self.owner.objections.raise_deferred()

    def verify(self) -> None:
        """Collective: raises MismatchError if the replicas have drifted apart."""
        self.replica.follow()
        when = f"at {call_site()}"

        def run(comm: Communicator, everyone: AllMetadata) -> None:
            fault = self._compare_evidence(over(comm, self.ranks), everyone, when, True)
            self._refuse_later(comm, everyone, fault)

        announcement = Announcement(self.drift.evidence(of_weights=True))
        self.owner.scheduler.run(
            Operation(Header(self.channel, "verify replicas"), run, announcement)
        )
        self.owner.objections.raise_deferred()


class _StepOperation(Operation):
    """Makes its announcement anew for each round, since the rank may shadow a pass as it waits."""

    def __init__(self, step: StepRound, announcement: Announcement, known: KnownNorm) -> None:
        self.header = step.header
        self._step, self._announcement, self._known = step, announcement, known
        moves_tensors = announcement.buffers.needs_copy or announcement.has_local_norm
        self.on_host_if_equal = announcement.is_ordinary and not moves_tensors

    @property
    def metadata(self) -> Announcement:  # type: ignore[override]
        announcement = self._announcement
        shadowed = {
            gradients.number: late.SHADOWED
            for gradients in self._step.ownership.sets
            if gradients.is_shadowed
        }
        if announcement.joined or not shadowed:
            return announcement
        owed = tuple((dict(announcement.owed) | shadowed).items())
        return announcement._replace(owed=owed, has_data=False)

    def run(self, comm: Communicator, all_metadata: AllMetadata) -> KnownNorm:
        # The engine notes the line of each operation that another thread may come to run.
        return self._step.settle(comm, all_metadata, self._known, lambda: self.site or call_site())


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
