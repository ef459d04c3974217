"""Ends each backward pass by reducing the gradients of all the optimizers that it reached.

There is one reducer per group, not per optimizer, because on some ranks a pass may reach none of
an optimizer's parameters. Its `backward` says whether a pass is under way:

           a hook runs                       hold(), for microbatches
    IDLE ---------------> RUNNING      IDLE -----------------------> HELD
      ^                      |           ^                            | its last microbatch
      +----------------------+           +-------- HELD_LAST <--------+
        autograd has ended, and            the end of one_pass()
        the gradients are reduced
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.no_compile import no_compile
from dpl.comm.world import Group, rank
from dpl.errors import MismatchError
from dpl.train.gradients import agreement
from dpl.train.gradients.agreement import Decision, GradState, RankWeight
from dpl.train.gradients.buckets import Bucket
from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.gradients.launching import PassLauncher
from dpl.train.gradients.registry import Ownership, SetRegistry
from dpl.train.group import TrainingGroup, all_steppers, share_of, training_group, training_groups
from dpl.train.records.history import SKIPPED_PASS
from dpl.train.replicas.comparison import over
from dpl.train.replicas.outside_step import PassCheck

if TYPE_CHECKING:
    from dpl.train.step import Stepper

_PASS = Header("backward", "backward")


class Backward(Enum):
    IDLE = auto()
    RUNNING = auto()  # also after a pass that raised, until the next one ends
    HELD = auto()  # further backward calls will add to the same gradients, so buckets wait
    HELD_LAST = auto()  # in the last of those calls, so buckets may start


class PassMetadata(NamedTuple):
    """What a rank announces as its pass ends. Where all are equal, nothing more is negotiated."""

    grad_states: tuple[tuple[int, GradState], ...]
    total: float | None
    batch: str
    even: bool  # the rank's weight is the mean weight
    # The rank's weight is not 0. Ranks that differ in this must negotiate.
    counts: bool
    extras: tuple[str, ...]  # see `TrainingGroup.pass_extras`


class Reducer:
    """Opens and ends the passes of one group."""

    def __init__(self, owner: TrainingGroup) -> None:
        self.owner, self.backward = owner, Backward.IDLE
        self.sets = SetRegistry()
        self.pass_check = PassCheck()
        self._launcher: PassLauncher | None = None  # of the pass under way
        self._compiled_on: int | None = None  # the thread, if compiled autograd runs that pass

    def begin_session(self) -> None:
        """Moves to a new engine, and forgets what was planned for the one before shutdown()."""
        # A pass that has raised, perhaps on this rank alone, would count as under way.
        self._launcher, self.backward = None, Backward.IDLE
        for gradients in self.sets.all():
            gradients.in_pass = False
            gradients.forget_plan()

    def new_ownership(self, compression: torch.dtype | None) -> Ownership:
        self.pass_check = PassCheck()  # a new optimizer may accumulate differently
        return self.sets.new_ownership(lambda number: GradientSet(number, self, compression))

    @property
    def is_in_pass(self) -> bool:
        return self.backward is not Backward.IDLE

    @property
    def is_held(self) -> bool:
        return self.backward in (Backward.HELD, Backward.HELD_LAST)

    def apply_pending_scales(self) -> None:
        """Leaves the script the true gradients, also after a backward call that has raised."""
        for gradients in () if self.is_held else self.sets.all():
            gradients.pending.apply()

    def follow_parameters(self) -> None:
        for stepper in self.owner.steppers:
            stepper.follow_parameters(in_pass=True)

    # Sending buckets while the pass goes on.

    def set_that_reduces(self, parameter: Tensor) -> GradientSet | None:
        """Returns the parameter's set, if a pass that began now would reduce it, with no join()."""
        for gradients in () if self.owner.is_joined else self.sets.all():
            if id(parameter) in gradients.ids and gradients.syncing and gradients.reduces:
                return gradients
        return None

    def launcher_before_autograd(self, first: GradientSet) -> PassLauncher:
        """For a pass that opens with the sum of its loss's counts."""
        if self._launcher is None:  # otherwise the last pass has raised, and this one continues it
            self._launcher = PassLauncher(self.owner.scheduler, first)
            self._launcher.expect(self.sets.all())
        return self._launcher

    def begin_launching(self, first: GradientSet) -> PassLauncher | None:
        """Opens the pass from its first hook, unless it is open. None if buckets have to wait."""
        if self.backward is Backward.HELD:
            return None
        if self._launcher is None:
            self._launcher = PassLauncher(self.owner.scheduler, first)
            if self._launcher.expect(self.sets.all()):
                self._launcher.open()
        return self._launcher

    def open_loop(self) -> None:
        """Opens the pass of a loop over microbatches, while the ranks are still together.

        The ranks begin their last microbatches at different times, so a round there would stall.
        """
        first = next((each for each in self.sets.all() if each.buckets.all and each.reduces), None)
        if first is not None and self._launcher is None:
            self._launcher = PassLauncher(self.owner.scheduler, first, is_sure=False)
            self._launcher.expect(self.sets.all())
            if self._launcher.site:  # also with nothing to reserve, or the others would wait
                self._launcher.open()

    # Finding the end of a pass.

    def watch_task(self) -> None:
        """Has autograd call back at the end of the backward call that is running a hook."""
        if tracker := self.owner.tracker:
            local = any(each.is_local or not each.syncing for each in self.sets.all())
            tracker.begin_pass(accumulating=local)
        if self.backward is Backward.IDLE:
            self.backward = Backward.RUNNING
        # Compiled autograd calls hooks with no node running, and drops the callback.
        self._compiled_on = threading.get_ident() if _torch.current_node() is None else None
        _torch.at_end_of_task(self._task_ended)

    def end_call(self, error: object, *_: object) -> None:
        """An exit callback of each outermost backward call, on the script's thread."""
        if error:  # the call may have reached a set only through a nested one
            self.apply_pending_scales()
        if self._compiled_on == threading.get_ident():
            self._compiled_on = None
            if not error:
                self._task_ended()

    @no_compile
    def _task_ended(self) -> None:
        node = _torch.current_node()
        if node is not None:
            # A nested task, as under reentrant checkpointing. The pass ends with the outermost.
            @no_compile
            def back_in_outer_task(*_: Any) -> None:
                handle.remove()
                self.watch_task()

            handle = node.register_hook(back_in_outer_task)
        elif self.backward is Backward.RUNNING:
            try:
                self._end_pass()
            finally:
                self.backward = Backward.IDLE

    @contextmanager
    def one_pass(
        self, parameters: Iterable[Tensor], meets: Callable[[], bool] = lambda: False
    ) -> Iterator[Callable[[], None]]:
        """Makes the backward calls inside, even if there is none, one pass over `parameters`.

        It yields a function to call before the last of them. Only then do buckets start. If
        `meets()` at the end, a rank that has reached no parameter takes part in the others' pass.
        """
        self.hold()
        try:
            yield self._begin_last_backward
            ids = set(map(id, parameters))
            for gradients in self.sets.all():
                if not ids.isdisjoint(gradients.ids):
                    gradients.in_pass = True
            if (meeting := meets() and self.owner.scheduler.size > 1) or ids:
                self._end_pass(meeting)
        finally:
            self.backward = Backward.IDLE
            self.apply_pending_scales()

    def hold(self) -> None:
        self.backward = Backward.HELD

    def _begin_last_backward(self) -> None:
        if self.backward is Backward.HELD:
            self.backward = Backward.HELD_LAST

    def _end_pass(self, even_if_empty: bool = False) -> None:
        launcher, self._launcher = self._launcher, None
        try:
            if launcher is not None:
                launcher.launch_rest()
            buckets = self._agree_and_reduce(even_if_empty, launcher.site if launcher else "")
            if launcher is not None:
                launcher.wait()
            for bucket in buckets:
                bucket.deliver(self.owner.scheduler)
        finally:
            if launcher is not None:
                launcher.end()
        self.owner.objections.raise_deferred()

    def _agree_and_reduce(self, even_if_empty: bool, site: str) -> list[Bucket]:
        self.follow_parameters()
        reached = [each for each in self.sets.all() if each.in_pass]
        grad_states = {each.number: each.describe() for each in reached if each.syncing}
        local = [each for each in reached if not each.syncing]
        for gradients in local:  # all of them first, since their gradients may share a version
            gradients.pending.apply()
        for gradients in local:
            gradients.end_local_pass()
        if not (grad_states or even_if_empty):
            return []
        own, scheduler = agreement.rank_weight(self.owner), self.owner.scheduler
        even = own.total == own.weight * scheduler.size
        extras = self.owner.pass_extras.copy()
        metadata = PassMetadata(
            tuple(grad_states.items()), own.total, own.batch, even, own.weight != 0, tuple(extras)
        )
        reduce = partial(self._reduce_pass, own, grad_states, extras.values())
        operation = Operation(_PASS, reduce, metadata)
        operation.site, operation.advice = site, SKIPPED_PASS
        buckets: list[Bucket] = scheduler.run(operation)
        return buckets

    # Reducing, inside a matched operation. Each returns the buckets that are still to be delivered.

    def _reduce_pass(
        self,
        own: RankWeight,
        described: Mapping[int, GradState],
        extras: Collection[Callable[..., None]],
        comm: Communicator,
        all_metadata: AllMetadata,
    ) -> list[Bucket]:
        comm.end_reservation()
        if extras and len({each and each.extras for each in all_metadata}) == 1:
            for extra in extras:
                extra(lambda tensor: comm.allreduce([tensor], Reduction()))
        if not any(each and each.grad_states for each in all_metadata):
            return []
        if self.pass_check.count_pass():
            self._check_drift(comm, all_metadata, own.absent)
        metadata: PassMetadata = next(iter(all_metadata))
        share = common_share(comm, own, metadata.even) if len(all_metadata) == 1 else None
        if share is None:
            reached = {number for each in all_metadata if each for number, _ in each.grad_states}
            return self.reduce_uneven(comm, own, sorted(reached), described)
        buckets = []
        for number, held in described.items():
            decision = Decision(
                held.layout, 1 / comm.size if held.local else share, frozenset(held.stale)
            )
            buckets += self._reduce_set(comm, self.sets.by_number[number], held, decision, own)
        return buckets

    def _check_drift(self, comm: Communicator, all_metadata: AllMetadata, absent: bool) -> None:
        present = {each: ranks for each, ranks in all_metadata.items() if each}
        states = [pair for each in present for pair in each.grad_states]
        if any(held.local for _, held in states):  # the weights may have moved by local gradients
            return
        reached = {number for number, _ in states}
        checked = None
        for stepper in () if absent else self.owner.steppers:
            if not reached.isdisjoint(each.number for each in stepper.ownership.sets):
                checked = stepper
        warning = self.pass_check.run(over(comm, self.owner.scheduler.ranks), checked)
        if warning and not absent:
            speaks = comm.rank == min(map(min, present.values()))
            self.owner.objections.refuse_after_round(warning, speaks)

    def reduce_uneven(
        self,
        comm: Communicator,
        own: RankWeight,
        numbers: Iterable[int],
        described: Mapping[int, GradState],
    ) -> list[Bucket]:
        """Reduces gradients when the ranks differ in weight or in the parameters that they used.

        `described` has the sets that this rank's own pass has reached, by their numbers.
        """
        sets = {number: found for number in numbers if (found := self.sets.by_number.get(number))}
        mine = {number: described.get(number) or each.describe() for number, each in sets.items()}
        rank_weights, grad_states = zip(*comm.compare((own, mine)), strict=True)
        ranks = self.owner.scheduler.ranks
        shares = agreement.shares(
            rank_weights, ranks, partial(self.owner.history.compare, self.owner.scheduler, comm)
        )
        buckets = []
        for number, gradients in sets.items():
            if all(number in held for held in grad_states):
                alike = [held[number] for held in grad_states]
                decision = agreement.decide(alike, shares, ranks, comm.rank)
                buckets += self._reduce_set(comm, gradients, mine[number], decision, own)
            else:  # its optimizer is garbage, which some rank has already collected
                gradients.discard_buckets()
                gradients.in_pass = False
        return buckets

    def _reduce_set(
        self,
        comm: Communicator,
        gradients: GradientSet,
        held: GradState,
        decision: Decision,
        own: RankWeight,
    ) -> list[Bucket]:
        if not own.absent:
            self.owner.note_caught_up()
        return gradients.end_reduced_pass(comm, held, decision, shadowed=own.absent)

    def shadow_pass(self) -> Operation:
        """Builds the part of a rank that has not made the others' pass."""

        def run(comm: Communicator, all_metadata: AllMetadata) -> None:
            self.follow_parameters()
            own = agreement.rank_weight(self.owner, absent=True)
            if self._launcher is not None:  # this rank's own pass has raised
                self._launcher.end()
                self._launcher = None
            try:
                self._reduce_pass(own, {}, (), comm, all_metadata)
            except MismatchError as error:
                # Nobody waits for this operation, so the call that the rank is in must raise.
                if awaited := self.owner.scheduler.awaited():
                    self.owner.scheduler.withdraw(awaited[0], error)
                raise

        return Operation(_PASS, run)


def common_share(comm: Communicator, own: RankWeight, even: bool) -> float | None:
    """Returns this rank's share, or None on all ranks if their weights do not add up."""
    total = own.total
    if total is None or not even:
        summed = torch.tensor(own.weight, dtype=torch.float64, device="cpu")
        comm.host.allreduce([summed], Reduction())
        if total is not None and total != summed.item():
            return None
        total = summed.item()
    return share_of(own.weight, total, comm.size)


def reducer_for(group: Group | None) -> Reducer:
    owner = training_group(group)
    owner.reducer = owner.reducer or Reducer(owner)
    return owner.reducer


def latest_wrapped_with(ids: set[int]) -> "Stepper | None":
    """Finds the wrapped optimizer, of any group, that last took on one of these parameters."""
    for each in reversed(all_steppers()):
        if not ids.isdisjoint(map(id, each.replica.parameters)):
            return each
    return None


def counted_here(parameters: Iterable[Tensor], ranks: Sequence[int]) -> list[Tensor]:
    """Leaves out the parameters of which a lower one of `ranks` holds a replica."""
    lower = {each for each in ranks if each < rank()}
    elsewhere = [
        gradients.ids
        for owner in training_groups()
        for gradients in owner.gradient_sets
        if gradients.reduces and not lower.isdisjoint(owner.scheduler.ranks)
    ]
    return [p for p in parameters if not any(id(p) in ids for ids in elsewhere)]
