"""Remembers what this rank has done since it last agreed with the others, for advice.py.

It only watches: the engine shows it the calls that have matched, and the weights name the batches.
"""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine import inquiry
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.inquiry import Finding
from dpl.comm.engine.operation import Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.train.gradients import advice
from dpl.train.gradients.advice import History
from dpl.train.gradients.state import Backward, GroupState, Join

if TYPE_CHECKING:
    from dpl.train.group import TrainingGroup

_BATCHES_KEPT = 256


class Trail:
    """One group's `Witness`. Passes and steps count only if the ranks made them together."""

    kinds = frozenset({"backward", "step", "set_weight"})

    def __init__(self, owner: "TrainingGroup") -> None:
        self._owner = owner
        self._batches = deque([""], _BATCHES_KEPT)
        self._fetched = 0
        self._passes = self._usual_passes = self._unstepped = self._passes_per_step = 0
        self._lines: set[tuple[str, str]] = set()  # with the kind of call
        self._new_line = ""
        self._weighed = self._broke_off = False

    def note_batch(self, batch: str) -> None:
        if batch != self._batches[-1]:
            self._batches.append(batch)
            self._fetched += 1
            self._usual_passes, self._passes = self._passes or self._usual_passes, 0
            self._broke_off |= self._pass_has_raised()

    def saw(self, operation: Operation) -> None:
        kind = operation.header.kind
        if kind == "step":
            self._passes_per_step, self._unstepped = self._unstepped or self._passes_per_step, 0
            self._new_line, self._weighed = "", False
            return
        line = operation.site or call_site()
        is_new = (kind, line) not in self._lines
        self._weighed = kind == "set_weight"
        if kind == "backward":
            self._new_line = line if self._passes_per_step and is_new else ""
            if self._fetched:
                self._batches = deque([self._batches[-1]], _BATCHES_KEPT)
            self._fetched, self._broke_off = 0, False
            self._passes += 1
            self._unstepped += 1
        self._lines.add((kind, line))

    def testify(self, awaited: Operation | None) -> History:
        call, line = (awaited.header.kind, awaited.site) if awaited else ("", "")
        if call and _torch.current_task() != -1:  # such as a sum that the pass needs
            call = "backward"
        elif call == "compare loaders":  # which comes first in some steps
            call = "step"
        state = self._state
        return History(
            call,
            line,
            is_new_line=(call, line) not in self._lines,
            has_trained=bool(self._passes or self._usual_passes),
            batches=tuple(self._batches),
            fetched=self._fetched,
            passes=self._passes,
            usual_passes=self._usual_passes,
            unstepped=self._unstepped,
            passes_per_step=self._passes_per_step,
            new_pass_line=self._new_line,
            weighed=self._weighed,
            broke_off=self._broke_off or (call != "backward" and self._pass_has_raised()),
            joined=state is not None and state.join is not Join.OFF,
        )

    def explain(self, evidence: Mapping[int, Any]) -> Finding | None:
        return advice.explain(evidence)

    @property
    def _state(self) -> GroupState | None:
        return self._owner.reducer.state if self._owner.reducer else None

    def _pass_has_raised(self) -> bool:
        state = self._state
        return bool(state and state.backward is Backward.RUNNING and _torch.current_task() == -1)


def find_cause(scheduler: GroupScheduler, comm: Communicator) -> Finding | None:
    """Compares the evidence inside a matched operation, on all its ranks."""
    awaited = scheduler.awaited()
    witness = scheduler.rounds.witness
    return inquiry.find_cause(witness, awaited[0] if awaited else None, comm, scheduler.ranks)
