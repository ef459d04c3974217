"""Counts a rank's batches, passes and steps, so that an error can say what each rank has done.

Many mistakes look alike where they surface. A rank that skips a batch cannot be told from one that
leaves the others to a pass of their own. So an error names no cause, and lists possible remedies.
"""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine import inquiry
from dpl.comm.engine.operation import Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.errors import list_sides

DIFFERENT_BATCHES = (
    "Every rank needs the same dataset, sampler, seed and epoch in its dpl.DataLoader. If some "
    "ranks iterate over it alone, if only for a peek, call loader.set_epoch(epoch) before each "
    "epoch."
)
_GIVE_WEIGHT = (
    "set_weight() is collective: all ranks must call dpl.set_weight() before the pass. A rank that "
    "calls dpl.set_weight(0) there may skip the pass, but not step()."
)
_JOIN = "For loops of different lengths, use `with dpl.join():`."
SKIPPED_PASS = (
    f"Every rank must make each backward pass, unless its weight is 0. {_GIVE_WEIGHT} {_JOIN}"
)
_DECIDE_TOGETHER = (
    "To skip a batch or a step, or to leave the loop, decide together: "
    '`if dpl.allreduce(torch.as_tensor(skip), "max"): continue`. If backward() itself may raise, '
    "as when memory runs out, make it inside `with opt.no_sync():` and decide after it. With a "
    "dpl.MicrobatchLoader, batch.backward(loss_fn) retries in smaller microbatches."
)
_OWN_PASSES = (
    "Where the ranks' numbers of passes for a step differ, make all but the last inside "
    "`with opt.no_sync():`. For a pass that is not meant to train, use torch.autograd.grad()."
)
_OWN_FORWARD = (
    "In training mode batch norm is collective. Call model.eval() before a forward pass that only "
    "some ranks make, and model.train() after it."
)
# The calls of a training loop, with what may mend a mismatch in which some rank is in one.
_REMEDIES = {
    "backward": (_OWN_PASSES,),
    "step": (_GIVE_WEIGHT,),
    "set_weight": (_GIVE_WEIGHT,),
    "batch_norm": (_OWN_FORWARD,),
}
_COLLECTIVES = "allreduce", "allgather", "allgather_object", "reduce_scatter", "alltoall"
_COMBINING = frozenset(
    [*_COLLECTIVES, *(f"hvd.{kind}" for kind in _COLLECTIVES), "average", "gather", "Mean.compute"]
)


class Record(NamedTuple):
    """What one rank has done. Only passes and steps that the ranks made together count."""

    steps: int
    passes_since_step: int
    batch: str  # the loader's name for it, or "" outside a loader's loop
    passes_on_batch: int
    batches_without_pass: int  # between the latest pass and the current batch
    call: str = ""  # the kind of operation that the rank waits in, or "" if it has left the job
    line: str = ""
    advice: str = ""  # that operation's own

    def __str__(self) -> str:
        parts = [f"{_count(self.steps, 'step')}, then {_count(self.passes_since_step, 'pass')}"]
        if self.batches_without_pass:
            parts.append(f"left {_count(self.batches_without_pass, 'batch')} with no pass")
        if self.batch:
            parts.append(f"is at {self.batch}, after {_count(self.passes_on_batch, 'pass')} on it")
        parts.append(f"waits in {self.call} at {self.line}" if self.call else "has ended")
        return "; ".join(parts)


def _is_sum_of_numbers(operation: Operation) -> bool:
    result = operation.result
    is_number = isinstance(result, Tensor) and result.numel() == 1 and not result.is_inference()
    return is_number and ("op", "sum") in operation.header.details


class CallHistory:
    """One group's counts. The engine reports passes and steps, and the group reports batches."""

    kinds = frozenset({"backward", "step", *_COMBINING})

    def __init__(self) -> None:
        self.combinations = 0  # calls that bring the ranks' values together
        self._steps = self._passes_since_step = 0
        self._batch = ""
        self._passes_on_batch = self._batches_without_pass = 0
        # The latest numbers that the script has added up over the ranks, each with its version.
        self._sums: deque[tuple[weakref.ref[Tensor], int]] = deque(maxlen=8)

    def note_batch(self, batch: str) -> None:
        if batch != self._batch:
            self._batches_without_pass += bool(self._batch) and not self._passes_on_batch
            self._batch, self._passes_on_batch = batch, 0

    def saw(self, operation: Operation) -> None:
        if operation.header.kind in _COMBINING:
            self.combinations += 1
            if _is_sum_of_numbers(operation):
                self._sums.append((weakref.ref(operation.result), _torch.version(operation.result)))
        elif operation.header.kind == "step" and not operation.header.details:  # its first round
            self._steps += 1
            self._passes_since_step = 0
        elif operation.header.channel == "backward":  # a pass may open with a round on another one
            self._passes_since_step += 1
            self._passes_on_batch += 1
            self._batches_without_pass = 0

    def is_sum_over_ranks(self, number: Tensor) -> bool:
        """Says whether this very tensor is the result of a recent all-reduce, and unchanged."""
        sums = list(self._sums)
        return any(each() is number and _torch.version(number) == at for each, at in sums)

    def record(self, awaited: Operation | None) -> Record:
        done = Record(
            self._steps,
            self._passes_since_step,
            self._batch,
            self._passes_on_batch,
            self._batches_without_pass,
        )
        if awaited is None:
            return done
        call = awaited.header.kind
        if _torch.current_task() != -1:  # such as a sum that the pass needs
            call = "backward"
        elif call == "compare loaders":  # which comes first in some steps
            call = "step"
        return done._replace(call=call, line=awaited.site, advice=awaited.advice)

    def explain(self, records: Mapping[int, Record]) -> str:
        calls = dict.fromkeys(each.call for each in records.values())
        batches = {each.batch for each in records.values()}
        in_training = not _REMEDIES.keys().isdisjoint(calls)
        if [len(calls) > 1, len(batches) > 1, in_training].count(True) < 2:
            return ""  # as when a shape differs, which has nothing to do with the loop
        remedies = [each.advice for each in records.values() if each.call not in _REMEDIES]
        remedies.append(_DECIDE_TOGETHER)
        remedies += [remedy for call in calls for remedy in _REMEDIES.get(call, ())]
        if batches == {""}:
            remedies.append(_JOIN)
        elif len(batches) > 1:
            remedies.append(DIFFERENT_BATCHES)
        return "\n".join(
            [
                "What each rank has done:",
                list_sides({rank: str(each) for rank, each in records.items()}),
                "What may mend it:",
                *(f"  - {remedy}" for remedy in dict.fromkeys(remedies) if remedy),
            ]
        )

    def compare(self, scheduler: GroupScheduler, comm: Communicator) -> str:
        """Explains a mismatch that is found inside a matched operation. All its ranks call this."""
        awaited = scheduler.awaited()
        return inquiry.compare_histories(
            self, awaited[0] if awaited else None, comm, scheduler.ranks
        )


def _count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number} {noun}{plural * (number != 1)}"
