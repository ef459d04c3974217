"""Makes the ranks agree before each update, in one round of the engine.

In an ordinary step that round finds nothing to do but copy the buffers. Otherwise it copies new
parameters, reduces the gradients that backward left local, or raises because the replicas have
drifted apart. What to do follows from the metadata alone, so that all ranks do the same.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm import world
from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.train import weights
from dpl.train.gradients import late
from dpl.train.gradients.norm_cache import NormCache
from dpl.train.gradients.reducer import Reducer
from dpl.train.gradients.registry import Claim
from dpl.train.replicas import drift, options, unwrapped
from dpl.train.replicas.buffers import SharedBuffers, Summary
from dpl.train.replicas.drift import DriftCheck, Evidence
from dpl.train.replicas.options import Options


class StepMetadata(NamedTuple):
    """What a rank announces at step()."""

    options: Options = ()
    evidence: Evidence = Evidence()
    buffers: Summary = Summary()
    strays: tuple[unwrapped.Stray, ...] = ()
    owed: late.Owed = ()
    has_changed: bool = False  # its parameters are not those of the last step
    has_data: bool = False
    norm_known: bool = False
    has_local_norm: bool = False  # local parameters count in `max_grad_norm`
    joined: bool = False  # it has finished its join() block, and only shadows this step


class Agreed(NamedTuple):
    """What the round has learnt of the gradients' norm."""

    cache: NormCache | None = None  # from the reduction, if it still holds on all ranks
    local_squares: Tensor | None = None  # of all ranks' local parameters


class StepRound:
    """Builds and runs that round for one optimizer."""

    def __init__(
        self, channel: Hashable, reducer: Reducer, claim: Claim, check: DriftCheck, shared: bool
    ) -> None:
        """With `shared`, it copies the buffers."""
        self._header = Header(channel, "step")
        self._reducer, self._claim, self._check = reducer, claim, check
        self._buffers = SharedBuffers(check.replica) if shared else None
        self._late = late.LateReduction(reducer, claim)

    def run(self, local_squares: Tensor | None) -> Agreed:
        """Collective. `local_squares` is the squared norm of this rank's local gradients."""
        reducer, scheduler = self._reducer, self._reducer.scheduler
        if scheduler.size == 1:
            return Agreed(None, local_squares)
        self._check.last_update.steps += 1
        reducer.state.begin_step()
        try:
            known = self._claim.gradients.norm_cache
            metadata = self._metadata(known, local_squares is not None)
            agreed: Agreed = scheduler.run(self._operation(metadata, known, local_squares))
        finally:
            reducer.state.end_wait()
        reducer.state.caught_up(weights.current(reducer.group).own)
        if reducer.warnings:
            reducer.give_warnings()
        return agreed

    def shadow(self) -> Operation:
        self._check.last_update.steps += 1
        return self._operation(StepMetadata(buffers=self._summarize(False), joined=True))

    def verify(self) -> None:
        """Collective: raises MismatchError if the replicas have drifted apart."""
        evidence = self._check.evidence(of_weights=True)
        metadata = StepMetadata(options.of(self._check.replica, everything=True), evidence)
        check = partial(self._check_replicas, when=f"at {call_site()}")
        header = self._header._replace(kind="verify replicas")
        self._reducer.scheduler.run(Operation(header, check, metadata))
        self._reducer.give_warnings()

    def synchronize(self, comm: Communicator, speaks: bool) -> None:
        """Copies new parameters, inside a matched operation."""
        if names := self._check.replica.synchronize(comm, self._reducer.scheduler.ranks):
            warning = (
                f"the new parameter {names[0]} differed between the ranks when they first used it, "
                "so that gradient is not the one of one process. Make it with the same random "
                "numbers on all ranks, or dpl.broadcast it before its first use."
            )
            self._reducer.warnings.append((warning, speaks))

    def _metadata(self, known: NormCache | None, has_local_norm: bool) -> StepMetadata:
        norm_known = known is not None and known.release()  # first: reading may drop its marks
        owed, evidence = self._late.owed(), self._check.evidence()
        return StepMetadata(
            options.of(self._check.replica, everything=evidence.thorough),
            evidence,
            self._summarize(evidence.thorough),
            unwrapped.strays() if drift.is_due(self._check.steps) else (),
            owed,
            self._check.replica.has_changed,
            weights.current(self._reducer.group).own > 0,
            norm_known,
            has_local_norm,
        )

    def _summarize(self, thoroughly: bool) -> Summary:
        return _NO_BUFFERS if self._buffers is None else self._buffers.summarize(thoroughly)

    def _operation(
        self, metadata: StepMetadata, known: NormCache | None = None, squares: Tensor | None = None
    ) -> Operation:
        run = partial(self._settle, call_site(), known, squares)
        return _StepOperation(self._header, run, metadata, self._late)

    def _settle(
        self,
        site: str,
        known: NormCache | None,
        squares: Tensor | None,
        comm: Communicator,
        all_metadata: AllMetadata,
    ) -> Agreed:
        """Makes the ranks' parameters, gradients and buffers equal."""
        active = {each: ranks for each, ranks in all_metadata.items() if not each.joined}
        when = f"before step {self._check.steps} at {site}"
        self._reducer.pass_check.note_step()
        try:
            if any(each.has_changed for each in active):
                self.synchronize(comm, _speaks(comm, active))
            if len(active) > 1:
                self._check_replicas(comm, active, when)
            if is_late := any(each.owed for each in active):
                owed = [(each.owed, ranks) for each, ranks in active.items()]
                self._warn(comm, active, self._late.settle(comm, owed, site))
            elif len({each.evidence.gradients for each in active}) > 1:
                ranks = self._reducer.scheduler.ranks
                self._check.compare_gradients(comm, ranks, when, _is_among(comm, active))
            if self._buffers is not None:
                self._copy_buffers(self._buffers, comm, all_metadata, active)
            if any(each.has_local_norm for each in active):
                squares = _sum_over_ranks(comm, squares)
            holds = not is_late and all(each.norm_known for each in active)
            return Agreed(known if holds else None, squares)
        finally:
            self._claim.gradients.end_step()

    def _check_replicas(self, comm: Communicator, active: AllMetadata, when: str) -> None:
        ranks, takes_part = self._reducer.scheduler.ranks, _is_among(comm, active)
        held = {ranks[r]: each.options for each, members in active.items() for r in members}
        if difference := options.first_difference(held):
            self._check.last_update.drift_reported = True
            raise options.error(*difference, drift.agreed(comm, when if takes_part else None))
        if len({each.evidence[:2] for each in active}) > 1:
            self._warn(comm, active, self._check.compare_weights(comm, ranks, when, takes_part))
        self._warn(comm, active, unwrapped.judge([each.strays for each in active]))

    def _copy_buffers(
        self, shared: SharedBuffers, comm: Communicator, everyone: AllMetadata, active: AllMetadata
    ) -> None:
        if len(everyone) == 1:
            return shared.broadcast(comm, 0)
        if len({each.buffers.form for each in everyone}) > 1:
            raise shared.forms_differ(comm, self._reducer.scheduler.ranks)
        with_data = {each: ranks for each, ranks in active.items() if each.has_data}
        if len({each.buffers for each in with_data}) > 1:
            self._warn(comm, active, shared.find_losses(comm, _is_among(comm, with_data)))
        shared.broadcast(comm, _lowest(with_data.values() or active.values()))

    def _warn(self, comm: Communicator, active: AllMetadata, warning: str | None) -> None:
        if warning is not None and _is_among(comm, active):
            self._reducer.warnings.append((warning, _speaks(comm, active)))


_NO_BUFFERS = Summary()


class _StepOperation(Operation):
    """Makes its metadata anew for each round, since the rank may shadow a pass while it waits."""

    def __init__(
        self,
        header: Header,
        run: Callable[[Communicator, AllMetadata], Agreed],
        metadata: StepMetadata,
        reduction: late.LateReduction,
    ) -> None:
        super().__init__(header, run, metadata)
        self._late = reduction

    @property
    def metadata(self) -> Any:
        metadata: StepMetadata = self._metadata
        if metadata.joined or (owed := self._late.with_shadowed(metadata.owed)) is metadata.owed:
            return metadata
        return metadata._replace(owed=owed, has_data=False)

    @metadata.setter
    def metadata(self, metadata: Any) -> None:
        self._metadata = metadata


def _lowest(groups_of_ranks: Iterable[Iterable[int]]) -> int:
    return min(map(min, groups_of_ranks))


def _is_among(comm: Communicator, some: AllMetadata) -> bool:
    return any(comm.rank in ranks for ranks in some.values())


def _speaks(comm: Communicator, active: AllMetadata) -> bool:
    return comm.rank == _lowest(active.values())


def _sum_over_ranks(comm: Communicator, squares: Tensor | None) -> Tensor:
    total = torch.zeros(1, dtype=torch.float64, device=world.device())
    if squares is not None:
        total.copy_(squares, non_blocking=not total.is_cpu)
    comm.allreduce([total], Reduction())
    return total[0]
