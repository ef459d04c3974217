"""Names the reason why ranks are out of step in training, and a remedy. It does not communicate.

Many mistakes look alike where they surface: one rank is in backward(), and another is not, or is
at another batch. What each rank did before tells them apart; evidence.py keeps that.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from dpl.comm.engine.inquiry import Finding
from dpl.comm.engine.operation import Operation
from dpl.errors import group_by_value, name_ranks

DIFFERENT_BATCHES = (
    "Every rank needs the same dataset, sampler, seed and epoch in its dpl.DataLoader. If some "
    "ranks iterate over it alone, if only for a peek, call loader.set_epoch(epoch) before each "
    "epoch."
)


class History(NamedTuple):
    """What one rank has done. Passes and steps are those that the ranks made together."""

    call: str  # the kind of operation that it waits in, or "" if it has left the job
    line: str
    is_new_line: bool  # it has not met the others at that line before
    has_trained: bool
    batches: tuple[str, ...]  # from that of the latest pass on; "" where an iteration has ended
    fetched: int  # how many have followed that one, even if not all are kept
    passes: int  # on the current batch
    usual_passes: int  # on the batch before
    unstepped: int  # passes since the latest step
    passes_per_step: int  # before the latest step
    new_pass_line: str  # that of the latest unstepped pass, if it was the first one there
    weighed: bool  # set_weight() has followed the latest pass and step
    broke_off: bool  # a backward() has raised since the latest pass
    joined: bool

    @property
    def batch(self) -> str:
        return self.batches[-1]

    @property
    def is_done_with_batch(self) -> bool:
        return bool(self.batch) and self.passes >= max(self.usual_passes, 1) and not self.unstepped

    @property
    def is_due_to_step(self) -> bool:
        return bool(self.passes) and self.unstepped >= max(self.passes_per_step, 1)

    def has_passed(self, other: "History") -> bool:
        """Has this rank been at the other's batch, and gone on? Names repeat in each epoch."""
        has_been_there = other.batch not in ("", self.batch) and other.batch in self.batches
        return has_been_there and self.fetched > other.fetched


Ranks = Mapping[int, History]

_DECIDE = '`if dpl.allreduce(torch.as_tensor(skip), "max"): continue`'
_GIVE_WEIGHT = (
    "set_weight() is collective: all ranks must call dpl.set_weight() before the pass. A rank that "
    "calls dpl.set_weight(0) there may skip the pass, but not step()."
)
_JOIN = "For loops of different lengths, use `with dpl.join():`."
SKIPPED_PASS = (
    f"Every rank must make each backward pass, unless its weight is 0. {_GIVE_WEIGHT} {_JOIN}"
)

# Each has the ranks at fault in its first blank.
_SKIPPED_BATCH = (
    "Cause: {} skipped a batch that others train on, as after a NaN or for lack of memory. Skip it "
    f"on all ranks or on none: before backward(), decide together with {_DECIDE}. If backward() "
    "itself may fail, make it inside `with opt.no_sync():` and decide after it."
)
_BROKEN_PASS = (
    "Cause: on {} backward() raised midway, as when memory runs out, and the script went on. The "
    "others cannot leave a pass that communicates. Make it inside `with opt.no_sync():`, which "
    f"leaves the reduction to step(), and before that decide together with {_DECIDE}."
)
_SKIPPED_STEP = (
    "Cause: {} went on without the step() that others take. Skip it on all ranks or on none: "
    f"decide together with {_DECIDE}, or from what is equal on all ranks, such as the gradients."
)
_LONE_PASS = (
    "Cause: {} made a backward pass alone, at {}, and each pass that reaches the model's "
    "parameters is collective. Use torch.autograd.grad(), which stays local; or make the pass "
    "inside `with opt.no_sync():` and call opt.zero_grad() after it."
)
_MORE_PASSES = (
    "Cause: {} made more backward passes for this step than others. Make all but each rank's last "
    "one inside `with opt.no_sync():`; their numbers may then differ. For a pass that is not meant "
    "to train, use torch.autograd.grad()."
)
_FEWER_PASSES = (
    f"Cause: {{}} made fewer backward passes than others. {_JOIN} To skip a batch, as after a NaN, "
    f"decide together with {_DECIDE}."
)
_LONE_FORWARD = (
    "Cause: {} ran a synchronized batch norm alone, and in training mode that is collective. Call "
    "model.eval() before a forward pass that only some ranks make, and model.train() after it."
)
_LEFT_LOOP = (
    "Cause: {} left the loop over the loader, while others go on. To stop early, decide together: "
    '`if dpl.allreduce(torch.as_tensor(stop), "max"): break`. If nothing stopped it, its dataset '
    "or sampler is shorter than theirs; all ranks need the same."
)


def explain(ranks: Ranks) -> Finding | None:
    """Returns the first cause that the evidence shows. The more specific ones come first."""
    if any(each.joined for each in ranks.values()):
        return None
    causes = _broken_pass, _lone_pass, _went_on, _left_loop, _lone_forward, _same_batch
    return next(filter(None, (cause(ranks) for cause in causes)), None)


def _broken_pass(ranks: Ranks) -> Finding | None:
    broken = _some(ranks, lambda each: each.broke_off)
    if broken and _waiting_in(ranks, "set_weight"):
        return _finding(f"{_BROKEN_PASS} It is too late for a new weight: {_GIVE_WEIGHT}", broken)
    return _finding(_BROKEN_PASS, broken)


def _lone_pass(ranks: Ranks) -> Finding | None:
    # A lone pass may have met the others' training pass. Then that rank's own is left over.
    lone = _some(ranks, lambda each: bool(each.new_pass_line))
    if lone and lone.keys() == _waiting_in(ranks, "backward").keys():
        return _finding(_LONE_PASS, lone, next(iter(lone.values())).new_pass_line)
    outside = _some(ranks, lambda each: each.call == "backward" and not each.batch)
    if outside and all(each.batch for rank, each in ranks.items() if rank not in outside):
        return _finding(_LONE_PASS, outside, next(iter(outside.values())).line)
    lines = group_by_value((r, each.line) for r, each in _waiting_in(ranks, "backward").items())
    for line, members in sorted(lines.items(), key=lambda side: len(side[1])):
        others = [each for rank, each in ranks.items() if rank not in members]
        if others and _is_lone(ranks[members[0]], others):
            return _finding(_LONE_PASS, members, line)
    return None


def _is_lone(own: History, others: list[History]) -> bool:
    """Judges a pass from a line at which no other rank is."""
    if any(each.call == "step" for each in others):
        return False  # they are still in a step, so it is one of that step's passes
    if own.batch and not own.passes:  # a batch of another loader, unless some rank has skipped one
        related = any(own.has_passed(each) or each.has_passed(own) for each in others)
        return own.is_new_line and not related and all(each.call == "backward" for each in others)
    if own.is_new_line:
        return own.has_trained and not (own.unstepped and own.batch)
    # A line of the training loop, run once more after that loop has ended.
    just_ended = not own.batch and own.usual_passes > 0 and not own.passes
    return just_ended and not any(map(own.has_passed, others))


def _went_on(ranks: Ranks) -> Finding | None:
    """Some ranks have left the batch at which others wait."""
    for behind in ranks.values():
        if not (ahead := _some(ranks, lambda each, behind=behind: each.has_passed(behind))):
            continue
        if behind.call == "step" or (behind.call != "backward" and behind.is_due_to_step):
            return _finding(_SKIPPED_STEP, ahead)
        rest = [rank for rank in ranks if rank not in ahead]
        if behind.is_done_with_batch:
            return _extra_call(behind, rest)
        if behind.passes and behind.unstepped:
            more = behind.call == "backward"
            return _finding(_MORE_PASSES, rest) if more else _extra_call(behind, rest)
        if behind.batches[-2:-1] == ("",) and _began_anew(next(iter(ahead.values())), behind):
            return Finding(DIFFERENT_BATCHES, tuple(ahead))
        return _finding(_SKIPPED_BATCH, ahead)
    return None


def _began_anew(ahead: History, behind: History) -> bool:
    return "" in ahead.batches[ahead.batches.index(behind.batch) :] and ahead.call == "backward"


def _extra_call(own: History, ranks: list[int]) -> Finding | None:
    if own.call == "backward":
        return _finding(_LONE_PASS, ranks, own.line)
    if own.call == "batch_norm":
        return _finding(_LONE_FORWARD, ranks)
    return Finding(Operation.advice, tuple(ranks))


def _left_loop(ranks: Ranks) -> Finding | None:
    if not all(each.batches[0] for each in ranks.values()):
        return None
    return _finding(_LEFT_LOOP, _some(ranks, lambda each: "" in each.batches))


def _lone_forward(ranks: Ranks) -> Finding | None:
    if any(each.call == "backward" and not each.batch for each in ranks.values()):
        return None  # with no loader, the next batch's forward pass looks the same
    return _finding(
        _LONE_FORWARD,
        _some(ranks, lambda e: e.call == "batch_norm" and (not e.batch or e.is_done_with_batch)),
    )


def _same_batch(ranks: Ranks) -> Finding | None:
    """The ranks are at one batch of a loader, or have no loader."""
    passing, stepping = _waiting_in(ranks, "backward"), _waiting_in(ranks, "step")
    weighing, some = _waiting_in(ranks, "set_weight"), next(iter(ranks.values()))
    if any(each.batch != some.batch for each in ranks.values()):
        return None
    if weighing and (passing or stepping):
        own = next(iter(weighing.values()))
        if own.is_new_line or own.batch or not (stepping or own.weighed):
            return _finding(f"Cause: only {{}} called set_weight(). {_GIVE_WEIGHT}", weighing)
        return _finding(_SKIPPED_STEP if stepping else _SKIPPED_BATCH, weighing)
    if passing and stepping:
        if not some.unstepped:
            return _finding(f"Cause: {{}} made no backward pass. {SKIPPED_PASS}", stepping)
        if some.batch or some.unstepped != some.passes_per_step:
            return _finding(_MORE_PASSES, passing)
        # With no loader, nothing shows whether this is still the same batch.
        unless = "If this pass is meant for the same step, make the earlier ones under no_sync()."
        return _finding(f"{_SKIPPED_STEP} {unless}", passing)
    if passing and some.batch and some.is_due_to_step and not _waiting_in(ranks, "batch_norm"):
        return _finding(_MORE_PASSES, passing)  # the others make a call on their way to the step
    if passing and some.batch and not some.passes:
        return Finding(Operation.advice)
    if passing and not some.batch and not _waiting_in(ranks, "batch_norm"):
        done = [rank for rank in ranks if rank not in passing]
        if not any(ranks[rank].call for rank in done):
            return _finding(_FEWER_PASSES, done)
        unless = f"If it is still in its loop, the call above is at fault. {Operation.advice}"
        return _finding(f"{_FEWER_PASSES} {unless}", done)
    return None


def _some(ranks: Ranks, holds: Callable[..., bool]) -> Ranks:
    """The ranks of which something holds, unless it holds of all, which explains nothing."""
    found = {rank: each for rank, each in ranks.items() if holds(each)}
    return found if len(found) < len(ranks) else {}


def _waiting_in(ranks: Ranks, call: str) -> Ranks:
    return {rank: each for rank, each in ranks.items() if each.call == call}


def _finding(text: str, culprits: Iterable[int], *more: str) -> Finding | None:
    ranks = tuple(culprits)
    return Finding(text.format(name_ranks(ranks), *more), ranks) if ranks else None
