"""Follows the passes over parameters that dpl's optimizers reduce together."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.train.gradients import fusion
from dpl.train.gradients.accumulation import Accumulation
from dpl.train.gradients.agreement import Decision, GradState
from dpl.train.gradients.buckets import Bucket
from dpl.train.gradients.set_reducer import SetReducer
from dpl.train.gradients.state import Backward, SetState

if TYPE_CHECKING:
    from dpl.train.gradients.launching import PassLauncher
    from dpl.train.gradients.reducer import Reducer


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

    def __init__(self, number: int, owner: "Reducer", compression: torch.dtype | None) -> None:
        super().__init__(("bucket", number), compression)
        self.number, self._owner = number, owner
        self.state = SetState(owner.state)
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
        self._share = 0.0  # this rank's share when the current backward call began

    @property
    def scheduler(self) -> GroupScheduler:
        return self._owner.scheduler

    def share(self) -> float:
        return 1 / self.scheduler.size if self.state.is_local else self._owner.share()

    def hold(
        self,
        parameters: Iterable[Tensor],
        embedding_ids: Container[int],
        earlier: Mapping[int, SetState],
    ) -> None:
        """Makes these the set's parameters. `earlier` has the states of their former sets."""
        had = self.ids
        rehooked = self.hook(parameters, embedding_ids)
        for key in rehooked:
            self.accumulation.forget(key)
        if not self.parameters:
            self.accumulation.clear()
            self.filled_at = {}
        self.follow_weights()
        unreduced = []
        for parameter in self.parameters:
            key = id(parameter)
            if key not in had and key in earlier:
                self.state.inherit(earlier[key])
            elif key in rehooked and parameter.grad is not None:
                unreduced.append(parameter)
        if unreduced:
            self.accumulation.scale_late(unreduced)
            self.state.add_unreduced_gradients()

    def set_dormant(self, dormant: bool) -> None:
        if dormant and not self.dormant:
            self.buckets.free_memory()
        self.dormant = dormant

    @property
    def reduces(self) -> bool:
        return not self.dormant or self._owner.trains_on_shares()

    # During backward.

    @no_compile
    def _accumulated(self, parameter: Tensor) -> None:
        if self._filling is None:
            self._enter_task()
        filling = self._filling
        if filling and (bucket := filling.get(id(parameter))) and bucket.receive(parameter):
            assert self._launcher is not None
            bucket.share = self._share
            self._launcher.launch(bucket, parameter, self.compression)

    def _about_to_accumulate(self) -> None:
        if self._filling is not None:
            return
        state, begins = self.state, not self.state.in_pass
        self._enter_task()  # which completes the weight
        if begins and state.is_local:
            self.accumulation.drop_earlier_if_changed()
        elif begins and not state.syncing and (state.reduced_since_step or self._covers_others()):
            self.accumulation.keep_earlier()

    def _covers_others(self) -> bool:
        """True if this rank's share is so large that another may have weight 0, and skip the pass.

        Only then is it worth copying gradients from before the last step, which are mostly zeros.
        """
        return self._owner.share() * (self.scheduler.size - 1) > 1 - 1e-9

    def _enter_task(self) -> None:
        self._filling = {}
        _AtEndOfTask(self._leave_task)
        if self.reduces:
            self.state.begin_pass()
            self._owner.watch_task()
            if self.sends_early and self._owner.state.backward is not Backward.HELD:
                self._launcher = self._owner.begin_launching(self)
                self._filling, self._share = self.buckets.of, self.share()
        self._tallies[:] = [self.buckets.tallies if self._filling else {}]

    def _leave_task(self) -> None:
        self._tallies.clear()
        self._filling = self._launcher = None

    @property
    def sends_early(self) -> bool:
        """Says whether buckets may leave during a pass that is under way."""
        is_joined = self._owner.state.is_joined
        return bool(self.buckets.all) and not (self.state.no_sync_depth or is_joined)

    # Passes under no_sync().

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.state.enter_no_sync()
        try:
            self.follow_weights()
            yield
        finally:
            self.state.leave_no_sync()
            self.follow_weights()

    @no_compile
    def follow_weights(self) -> None:
        """Sets the factor for local passes. Called whenever it may have changed."""
        # A set is emptied when its model is collected, which may be after shutdown().
        if (self.state.syncing and not self.state.is_local) or self.dormant or not self.parameters:
            self.accumulation.clear()
            return
        size, share = self.scheduler.size, self._owner.share()
        factor = 1.0 if share == 1 / size else share * size
        self.accumulation.factor = factor
        # While the total weight is unknown the factor is NaN, and so differs from 1.
        if factor != 1 or self.state.reduced_since_step:
            self.accumulation.intercept(self._about_to_accumulate)

    def end_local_pass(self) -> None:
        self.state.end_local_pass()
        self.accumulation.after_pass()
        self.buckets.expect_again()

    # Reducing. All but `describe` run inside a matched operation.

    def describe(self) -> GradState:
        return self.grad_state(self.state.is_local, self.accumulation.has_earlier)

    def end_reduced_pass(
        self, comm: Communicator, held: GradState, decision: Decision, shadowed: bool
    ) -> list[Bucket]:
        """Returns the buckets that the caller must still deliver."""
        if decision.correction:
            self.accumulation.take_off_earlier(decision.correction)
        usable = self.reduce(comm, held, decision)
        self.state.end_reduced_pass(shadowed)
        self.accumulation.clear()
        if not self.state.syncing:  # step() has reduced inside no_sync()
            self.follow_weights()
        return usable

    def broadcast_from(self, comm: Communicator, root: int) -> None:
        """Gives all ranks the root's gradients."""
        held = self.grad_state().layout
        decision = Decision(comm.compare(held)[root], float(comm.rank == root), None)
        gradients, replaced = self._dense_as_agreed(comm, held, decision, range(len(held)))
        self._reduce_fused(comm, gradients, decision.share)
        fusion.put_back(replaced)
        self.state.end_shadowing()

    def end_step(self) -> None:
        if self.norm_cache is not None:
            self.norm_cache.release()
        self.norm_cache = None
        self.state.end_step()
