"""Lets a rank with no data *shadow* calls that only other ranks make: take part, at weight 0.

The engine asks while the rank waits in another call. What it may shadow depends on where it is:

| The rank                                 | Shadows                                         |
|------------------------------------------|-------------------------------------------------|
| Has a wrapped optimizer                  | The sums of a loss's counts                     |
| Has had weight 0, or is inside join()    | Also backward passes, batch norm and gathers    |
| Waits in step(), inside join()           | Also set_weight and average                     |
| Has finished its join() block            | Also step() and should_stop                     |
"""

import threading

from dpl.comm import confirmation
from dpl.comm.engine.callers import is_foreign
from dpl.comm.engine.operation import Header, Operation
from dpl.train import sums
from dpl.train.batch_norm import exchange
from dpl.train.gradients.reducer import Backward, reducer_for
from dpl.train.group import TrainingGroup
from dpl.train.weighting import count_round

_ALWAYS = frozenset({count_round.KIND})  # since local passes need not be alike on all ranks
_WITH_NO_DATA = _ALWAYS | {"backward", exchange.KIND, "gather"}
_IN_A_JOINED_STEP = _WITH_NO_DATA | {"set_weight", "average"}
_WHEN_FINISHED = _IN_A_JOINED_STEP | {"step", "should_stop", confirmation.KIND}


class Shadows:
    """The `JoinHook` of a group that trains."""

    def __init__(self, owner: TrainingGroup, has_finished: bool = False) -> None:
        self._owner, self._reducer = owner, reducer_for(owner.group)
        self._has_finished = has_finished
        self.count = 0  # of the calls that it has shadowed

    def kinds(self, awaited: Operation, waiting: threading.Thread) -> frozenset[str]:
        owner = self._owner
        # While only a prefetcher or a logging thread waits, the rank may yet make its own pass.
        if not (waiting is owner.trainer or is_foreign(waiting)):
            return frozenset()
        if self._has_run_out(awaited):
            return _WHEN_FINISHED if self._has_finished else _IN_A_JOINED_STEP
        if not owner.gradient_sets:
            return frozenset()
        # If the rank shadows a pass that it owed, the weights do not add up, and all ranks raise.
        may_lack_data = owner.is_joined or owner.may_skip_pass
        has_raised = self._reducer.backward is Backward.RUNNING and not awaited.awaited_in_backward
        is_between_passes = has_raised or not self._reducer.is_in_pass
        return _WITH_NO_DATA if may_lack_data and is_between_passes else _ALWAYS

    def _has_run_out(self, awaited: Operation) -> bool:
        """Says whether the rank is sure to make no further pass for the others' current step."""
        return self._has_finished or (self._owner.is_joined and awaited.header.kind == "step")

    def shadow(self, header: Header, awaited: Operation) -> Operation:
        owner = self._owner
        self.count += 1
        if header == count_round.OPENING or header.kind == count_round.KIND:
            has_samples = owner.weight.own > 0 and not self._has_run_out(awaited)
            return count_round.shadow(header, has_samples)
        if header.kind == "backward":
            return self._reducer.shadow_pass()
        if header.kind == "step":
            return next(s for s in owner.steppers if s.channel == header.channel).shadow()
        if header.kind == exchange.KIND:
            return exchange.shadow(owner, header)
        if header.kind == confirmation.KIND:
            return confirmation.confirmation()
        return sums.add_zeros(owner.scheduler, header)
