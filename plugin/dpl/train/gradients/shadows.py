"""Lets a rank with no data take part, at weight 0, in the calls that only other ranks make.

state.py says which kinds of call those are at each moment. The engine asks through its `JoinHook`.
"""

import threading
from typing import TYPE_CHECKING

from dpl.comm import confirmation
from dpl.comm.engine.callers import is_foreign
from dpl.comm.engine.operation import Header, Operation
from dpl.train import sums
from dpl.train.gradients import launching

if TYPE_CHECKING:
    from dpl.train.gradients.reducer import Reducer


class Shadows:
    def __init__(self, reducer: "Reducer") -> None:
        self._reducer, self._owner, self._state = reducer, reducer.owner, reducer.state

    def kinds(self, waiting: threading.Thread) -> frozenset[str]:
        # While only a prefetcher or a logging thread waits, the rank may yet make its own pass.
        if not (waiting is self._state.trainer or is_foreign(waiting)):
            return frozenset()
        return self._state.kinds_to_shadow(has_optimizer=bool(self._owner.gradient_sets))

    def shadow(self, header: Header) -> Operation:
        self._state.count_shadowed()
        if header == launching.OPENING:
            return launching.shadow_opening()
        if header.kind == "backward":
            return self._reducer.shadow_pass()
        if header.kind == "step":
            return next(s for s in self._owner.steppers if s.channel == header.channel).shadow()
        if header.kind == confirmation.KIND:
            return confirmation.confirmation()
        if header.kind in self._owner.shadows:
            return self._owner.shadows[header.kind](header)
        return sums.add_zeros(self._owner.scheduler, header)
