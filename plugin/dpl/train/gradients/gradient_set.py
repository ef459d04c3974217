"""Follows the passes over parameters that dpl's optimizers reduce together.

A set says what `p.grad` holds. A pass's first hook sets `in_pass`. It ends in one of three ways:

    it is reduced ----------------------> the gradients are the whole batch's, as is usual
    it is under no_sync() --------------> `is_local`, until a later pass or step() reduces them
    this rank only shadows the others' -> `is_shadowed`, until step() copies the gradients of a rank
                                          that made the pass, and may have edited them
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train.gradients import fusion
from dpl.train.gradients.accumulation import Accumulation
from dpl.train.gradients.agreement import Decision, GradState
from dpl.train.gradients.buckets import Bucket
from dpl.train.gradients.set_reducer import SetReducer

if TYPE_CHECKING:
    from dpl.train.gradients.launching import PassLauncher
    from dpl.train.gradients.reducer import Reducer

_UNSEEN_CALL = (
    "this backward pass has not come through backward() or torch.autograd.backward(), so dpl could "
    "not weight it under no_sync(). Use one of those, or leave no_sync() out."
)


class _AtEndOfTask:
    """Calls back when a backward call ends. One that raises only drops its callbacks."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback: Callable[[], None] | None = callback
        _torch.at_end_of_task(self)

    @no_compile
    def __call__(self) -> None:
        callback, self._callback = self._callback, None
        if callback is not None:
            callback()

    __del__ = __call__


class GradientSet(SetReducer):
    """The gradients of one optimizer, or those of a model that no optimizer updates."""

    def __init__(self, number: int, reducer: "Reducer", compression: torch.dtype | None) -> None:
        super().__init__(("bucket", number), compression)
        self.number, self._reducer, self._owner = number, reducer, reducer.owner
        self.in_pass = False  # reached by a pass that has not ended, or that raised
        self.is_local = self.is_shadowed = False
        self.reduced_since_step = False  # so later passes add to a gradient that all ranks share
        self.has_unreduced = False  # gradients made before their parameters had hooks
        self._no_sync_depth = 0
        self.accumulation = Accumulation(self.parameters)
        # No wrapped optimizer of these parameters is left. One rank may then make a pass alone, so
        # only those on a loader's shares are reduced.
        self.dormant = False
        # By the line of backward(): the buckets, of any set, filled by the last two passes that
        # began with this set.
        self.filled_at: dict[str, tuple[list[Bucket], list[Bucket]]] = {}
        # The buckets to fill, by their parameters' ids. None until a backward call's first hook.
        self._filling: dict[int, Bucket] | None = None
        self._launcher: PassLauncher | None = None
        self._is_weighed = False  # `begin_call` has seen the backward call that is under way
        self._share = 0.0  # this rank's share when the current backward call began

    @property
    def scheduler(self) -> GroupScheduler:
        return self._owner.scheduler

    def share(self) -> float:
        return 1 / self.scheduler.size if self.is_local else self._owner.share

    @property
    def syncing(self) -> bool:
        """Says whether a pass that ended now would be reduced."""
        # Under join() only a round can tell how many ranks share a pass, so none stays local.
        return self._no_sync_depth == 0 or self._owner.is_joined

    def hold(
        self,
        parameters: Iterable[Tensor],
        embedding_ids: Container[int],
        earlier: Mapping[int, "GradientSet"],
    ) -> None:
        """Makes these the set's parameters. `earlier` has their former sets."""
        had = self.ids
        rehooked = self.hook(parameters, embedding_ids)
        for key in rehooked:
            self.accumulation.forget(key)
        if not self.parameters:
            self.accumulation.clear()
            self.filled_at = {}
        for parameter in self.parameters:
            key = id(parameter)
            if key not in had and key in earlier:
                self._inherit(earlier[key])
            elif key in rehooked and parameter.grad is not None:
                self.in_pass |= self._reducer.is_in_pass
                self.has_unreduced |= not self._reducer.is_in_pass

    def _inherit(self, other: "GradientSet") -> None:
        """Parameters have come from another set. Reducing a gradient twice does no harm."""
        self.in_pass |= other.in_pass
        self.has_unreduced |= other.has_unreduced
        if other.is_local:
            self.is_local, self.is_shadowed = True, False

    def set_dormant(self, dormant: bool) -> None:
        if dormant and not self.dormant:
            self.buckets.free_memory()
        self.dormant = dormant

    @property
    def reduces(self) -> bool:
        return not self.dormant or (bool(self._owner.weight.batch) and not self.scheduler.broken)

    # During backward.

    @no_compile
    def _accumulated(self, parameter: Tensor) -> None:
        self.enter_task()
        filling = self._filling
        if filling and (bucket := filling.get(id(parameter))) and bucket.receive(parameter):
            assert self._launcher is not None
            bucket.share = self._share
            self._launcher.launch(bucket, parameter, self.compression)

    def enter_task(self) -> None:
        """Begins the set's part in a backward call. Only the call's first gradient does that."""
        if self._filling is not None:
            return
        self._filling = {}
        _AtEndOfTask(self._leave_task)
        if self.reduces:
            self.in_pass = True
            self._reducer.watch_task()
            if not self._is_weighed and self._local_weight() != 1:
                raise DplError(_UNSEEN_CALL)
            if self.sends_early and (launcher := self._reducer.begin_launching(self)):
                self._launcher, self._filling, self._share = launcher, self.buckets.of, self.share()
        self._tallies[:] = [self.buckets.tallies if self._filling else {}]

    def _leave_task(self) -> None:
        self._tallies.clear()
        self._filling = self._launcher = None

    @property
    def sends_early(self) -> bool:
        """Says whether buckets may leave during a pass that is under way."""
        return bool(self.buckets.all) and not (self._no_sync_depth or self._owner.is_joined)

    # Passes under no_sync().

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        # A loop over microbatches is one pass, which is local as a whole or not at all.
        depth = 0 if self._reducer.is_held else 1
        self._no_sync_depth += depth
        try:
            yield
        finally:
            self._no_sync_depth -= depth
            if not self._stays_local:  # as after a pass that has raised
                self.accumulation.clear()

    @property
    def _stays_local(self) -> bool:
        """Says whether a pass would add to gradients that are later reduced at a share of 1/N."""
        return (self.is_local or not self.syncing) and not self.dormant

    def _local_weight(self) -> float:
        """Returns how much a local pass counts. That is NaN while the total weight is unknown."""
        size, share = self.scheduler.size, self._owner.share
        return share * size if self._stays_local and share != 1 / size else 1.0

    @property
    def weighs_calls(self) -> bool:
        """Says whether the set needs `begin_call`, also outside a loop over microbatches."""
        keeps_earlier = self.reduced_since_step or self.accumulation.has_earlier
        return self._stays_local and (self._local_weight() != 1 or keeps_earlier)

    def begin_call(self, call_ends: ExitStack) -> float:
        """Comes before a backward call that will reach the set. Returns the call's weight."""
        begins = not (self.in_pass or self._is_weighed)
        if begins and self.is_local:
            self.accumulation.drop_earlier_if_changed()
        elif begins and not self.syncing and (self.reduced_since_step or self._covers_others()):
            self.accumulation.keep_earlier()
        call_ends.callback(setattr, self, "_is_weighed", self._is_weighed)
        self._is_weighed = True
        # A pending factor rounds differently on each rank, so what it has scaled must be reduced.
        self.in_pass |= self._reducer.is_held
        return self._local_weight()

    def _covers_others(self) -> bool:
        """True if this rank's share is so large that another may have weight 0, and skip the pass.

        Only then is it worth copying gradients from before the last step, which are mostly zeros.
        """
        return self._owner.share * (self.scheduler.size - 1) > 1 - 1e-9

    def end_local_pass(self) -> None:
        self.in_pass, self.is_local, self.is_shadowed = False, True, False
        self.accumulation.after_pass()
        self.buckets.expect_again()

    # Reducing. All but `describe` run inside a matched operation.

    def describe(self) -> GradState:
        return self.grad_state(self.is_local, self.accumulation.has_earlier)

    def end_reduced_pass(
        self, comm: Communicator, held: GradState, decision: Decision, shadowed: bool
    ) -> list[Bucket]:
        """Returns the buckets that the caller must still deliver."""
        if decision.correction:
            self.pending.apply()
            self.accumulation.take_off_earlier(decision.correction)
        usable = self.reduce(comm, held, decision)
        self.in_pass = self.is_local = self.has_unreduced = False
        self.reduced_since_step, self.is_shadowed = True, shadowed
        self.accumulation.clear()
        return usable

    def broadcast_from(self, comm: Communicator, root: int) -> None:
        """Gives all ranks the root's gradients."""
        held = self.grad_state().layout
        decision = Decision(comm.compare(held)[root], float(comm.rank == root), None)
        gradients, replaced = self._dense_as_agreed(comm, held, decision, range(len(held)))
        self._reduce_fused(comm, gradients, decision.share)
        fusion.put_back(replaced)
        self.is_shadowed = False

    def end_step(self) -> None:
        if self.norm_cache is not None:
            self.norm_cache.release()
        self.norm_cache = None
        # `is_local` stays. Only a step that has raised leaves it set, and the next one must reduce.
        self.reduced_since_step = self.is_shadowed = False
