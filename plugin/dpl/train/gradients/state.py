"""The state of a backward pass, from its first hook to step(). Only this module changes it.

Each group of ranks has one `GroupState`. Its `backward` says whether a pass is under way:

           a hook runs                       hold(), for microbatches
    IDLE ---------------> RUNNING      IDLE -----------------------> HELD
      ^                      |           ^                            | its last microbatch
      +----------------------+           +-------- HELD_LAST <--------+
        autograd has ended, and            end_pass()
        the gradients are reduced

Its `join` says where the rank is in `dpl.join()`. A rank *shadows* an operation when it takes part,
at weight 0, in a call that only other ranks made. It shadows more kinds towards the right:

           enter             step()
    OFF <--------> INSIDE <----------> IN_STEP
           leave     ^
                     +------------------------> FINISHED, until all ranks have ended the block

Each `GradientSet` has one `SetState`. The first hook of a pass sets `in_pass`. The end of
the pass clears it, and moves `last_pass`, whatever that was:

    a pass ends, and is reduced ------------> SETTLED
    a pass ends under no_sync() ------------> LOCAL, until a later pass or step() reduces
    the rank shadows the others' pass ------> SHADOWED, until step() copies the gradients of a rank
                                              that made the pass, and may have edited them

In an ordinary step the group goes IDLE, RUNNING, IDLE, and the gradients stay SETTLED.
"""

import threading
from enum import Enum, auto

from dpl.comm import confirmation
from dpl.comm.engine.callers import is_foreign

# The kinds of operation that a rank shadows.
COUNTS = "counts of a loss"  # at any time, since local passes need not be alike on all ranks
_WITH_NO_DATA = frozenset({"backward", "batch_norm", "gather", COUNTS})
_IN_A_JOINED_STEP = _WITH_NO_DATA | {"set_weight", "average"}
_WHEN_FINISHED = _IN_A_JOINED_STEP | {"step", "should_stop", confirmation.KIND}


class Backward(Enum):
    IDLE = auto()
    RUNNING = auto()  # also after a pass that raised, until the next one ends
    HELD = auto()  # further backward calls will add to the same gradients, so buckets wait
    HELD_LAST = auto()  # in the last of those calls, so buckets may start


class Join(Enum):
    OFF = auto()
    INSIDE = auto()
    IN_STEP = auto()
    FINISHED = auto()


class LastPass(Enum):
    SETTLED = auto()  # it was reduced, or there has been none
    LOCAL = auto()
    SHADOWED = auto()


class GroupState:
    """Says what this rank is doing in one group, and so which operations it may shadow."""

    def __init__(self, weight: float = 1) -> None:
        self.backward = Backward.IDLE
        self.join = Join.OFF
        self.shadowed_when_finished = 0  # the rank that finished last has the fewest
        self.trainer = threading.current_thread()  # the last to step, join or take weight 0
        self._may_have_skipped = weight == 0

    @property
    def is_joined(self) -> bool:
        return self.join is not Join.OFF

    def begin_pass(self) -> None:
        if self.backward is Backward.IDLE:
            self.backward = Backward.RUNNING

    def hold(self) -> None:
        self.backward = Backward.HELD

    def begin_last_backward(self) -> None:
        if self.backward is Backward.HELD:
            self.backward = Backward.HELD_LAST

    def end_pass(self) -> None:
        self.backward = Backward.IDLE

    def weight_changed(self, weight: float) -> None:
        """A rank at weight 0 may skip its pass, and a loader may set the next weight after that."""
        if weight == 0:
            self._may_have_skipped = True
            if not is_foreign(thread := threading.current_thread()):
                self.trainer = thread

    def caught_up(self, weight: float) -> None:
        """This rank has made a pass or a step with the others, so only its weight now counts."""
        self._may_have_skipped = weight == 0

    def enter_join(self) -> None:
        self.join, self.shadowed_when_finished = Join.INSIDE, 0
        self.trainer = threading.current_thread()

    def begin_step(self) -> None:
        self.trainer = threading.current_thread()
        if self.join is Join.INSIDE:
            self.join = Join.IN_STEP

    def finish_join(self) -> None:
        self.join = Join.FINISHED

    def end_wait(self) -> None:
        """The other ranks have come to the same step, or to the end of their join() block."""
        if self.is_joined:
            self.join = Join.INSIDE

    def leave_join(self) -> None:
        self.join = Join.OFF

    def count_shadowed(self) -> None:
        self.shadowed_when_finished += self.join is Join.FINISHED

    def kinds_to_shadow(self, has_optimizer: bool) -> frozenset[str]:
        if self.join is Join.FINISHED:
            return _WHEN_FINISHED
        if self.join is Join.IN_STEP:
            return _IN_A_JOINED_STEP
        # If the rank shadows a pass that it owed, the weights do not add up, and all ranks raise.
        may_lack_data = self.join is Join.INSIDE or self._may_have_skipped
        if has_optimizer and may_lack_data and self.backward is Backward.IDLE:
            return _WITH_NO_DATA
        return frozenset([COUNTS] if has_optimizer else [])


class SetState:
    """Says what `p.grad` holds, for the parameters of one `GradientSet`."""

    def __init__(self, group: GroupState) -> None:
        self.in_pass = False  # reached by a pass that has not ended, or that raised
        self.last_pass = LastPass.SETTLED
        self.reduced_since_step = False  # so later passes add to a gradient that all ranks share
        self.has_unreduced = False  # gradients made before their parameters had hooks
        self.no_sync_depth = 0
        self._group = group

    @property
    def is_local(self) -> bool:
        return self.last_pass is LastPass.LOCAL

    @property
    def syncing(self) -> bool:
        """Says whether a pass that ended now would be reduced."""
        # Under join() only a round can tell how many ranks share a pass, so none stays local.
        return self.no_sync_depth == 0 or self._group.is_joined

    def enter_no_sync(self) -> None:
        self.no_sync_depth += 1

    def leave_no_sync(self) -> None:
        self.no_sync_depth -= 1

    def begin_pass(self) -> None:
        self.in_pass = True

    def abandon_pass(self) -> None:
        self.in_pass = False

    def end_local_pass(self) -> None:
        self.in_pass, self.last_pass = False, LastPass.LOCAL

    def end_reduced_pass(self, shadowed: bool) -> None:
        self.in_pass, self.reduced_since_step, self.has_unreduced = False, True, False
        self.last_pass = LastPass.SHADOWED if shadowed else LastPass.SETTLED

    def add_unreduced_gradients(self) -> None:
        """New parameters have brought gradients that they got before they had hooks."""
        if self._group.backward is Backward.IDLE:
            self.has_unreduced = True
        else:
            self.in_pass = True

    def inherit(self, other: "SetState") -> None:
        """Parameters have come from another set. Reducing a gradient twice does no harm."""
        self.in_pass |= other.in_pass
        self.has_unreduced |= other.has_unreduced
        if other.is_local:
            self.last_pass = LastPass.LOCAL

    def end_shadowing(self) -> None:
        if self.last_pass is LastPass.SHADOWED:
            self.last_pass = LastPass.SETTLED

    def end_step(self) -> None:
        self.reduced_since_step = False
        # LOCAL is left only by a step that has raised. It stays, so that the next step reduces.
        self.end_shadowing()
