"""Finds the batch that a call of dpl is about, where the script reads ahead or has several loaders.

The evidence, in this order:

1. marks (marks.py): in the graph of a backward pass, on a call's arguments, or on the batch that
   the model has last seen;
2. the order of the batches, and which of them the script still holds (iteration.py);
3. the number of rows that the loss is over.

A batch that was fetched, or first used, after the loss was computed is ruled out.

Where that leaves several batches, and their shares differ, the search objects.

A prefetcher ends the iteration before the script's loop ends, and nothing announces that end. The
last batch then gets as many calls as the earlier batches did. Further calls are after the loop,
unless their value comes from that batch alone.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from dpl import _torch
from dpl.train.graphs import Root
from dpl.train.loader import advice, marks, stored
from dpl.train.loader.iteration import Batch, Choice, Iteration


class Use(Enum):
    PASS = auto()
    STEP = auto()  # with no backward pass before it
    WEIGHT = auto()  # set_weight, which usually comes before the forward pass
    AVERAGE = auto()
    MEAN = auto()  # which, unlike an average, depends on the size of the whole batch
    GATHER = auto()  # which names its loader

    @property
    def trains(self) -> bool:
        return self in (Use.PASS, Use.STEP)


class Answer(NamedTuple):
    choices: Sequence[Choice] = ()  # the last one gives the weights; with none, no loop is running
    objection: str | None = None  # the error, in case the call needs those weights


class Question(NamedTuple):
    """A call that needs a batch, and what went before it."""

    use: Use
    marked: Sequence[Batch]  # the batches that marks have shown
    current: Batch | None  # whose weight the group has
    trained: Batch | None = None  # of the last pass
    value: Any = None  # that the script has given to the call
    loss: Tensor | None = None  # of the last pass
    roots: Sequence[Root] = ()  # of this one


def search(call: Question, iterations: Sequence[Iteration]) -> Answer:
    """Answers one call, and changes nothing. The iteration last fetched from or used comes last."""
    use, marked = call.use, call.marked
    if marked and use.trains:
        return _in_one_loss(call, [*map(Choice, marked), *_unmarked(iterations, marked)])
    if marked:
        return _unless_over(call, Choice(marked[-1])) or Answer()

    # First come the new batches that no mark could have shown.
    last = _last_in_use(call, iterations)
    new = [choice for each in iterations if (choice := _next_of(each, use))]
    unseen = [each for each in new if _leaves_no_marks(each.batch, use, last)]
    if unseen and use.trains:
        return _in_one_loss(call, unseen)
    if unseen and (answer := _unless_over(call, unseen[-1])):
        return answer

    # Then the same batch again, and any other new one only if the loop over that one is over.
    again = last and _unless_over(call, Choice(last, not last.iteration.blind))
    others = [each for each in new if each not in unseen]
    if again and not (again.objection and others):
        return again
    if others and use.trains:
        running = [each for each in others if each.batch.iteration.open]
        return _in_one_loss(call, running or others[-1:])
    if others and (answer := _unless_over(call, others[-1])):
        return answer
    stores = [each for each in iterations if use is Use.PASS and _may_be_trained_unseen(each)]
    return Answer(objection=advice.stored(stores[-1].site) if stores else None)


def made_in_time(answer: Answer, loss_node: float) -> Answer:
    """Corrects the answer for a pass whose loss is older than the batch that was chosen.

    That happens where several forward passes come before the first backward pass.
    """
    if len(answer.choices) != 1 or not answer.choices[0].batch.came_after(loss_node):
        return answer
    iteration = answer.choices[0].batch.iteration
    known = dict.fromkeys([*iteration.waiting, *iteration.newest])
    older = [each for each in known if not (each.trained or each.came_after(loss_node))]
    if older and all(each.is_like(older[0]) for each in older):
        return Answer([Choice(max(older, key=lambda each: each.serial))])
    matters = iteration.weighs and iteration.varies
    return answer._replace(objection=advice.older_loss(iteration)) if matters else answer


def _last_in_use(call: Question, iterations: Sequence[Iteration]) -> Batch | None:
    """Returns the batch that the call is about, unless the script has moved on to a new one."""
    recent = [each.recent for each in reversed(iterations) if each.recent]
    if not call.use.trains:
        ahead = (batch for batch in recent if batch.iteration.behind or batch.iteration.background)
        return call.current or next(ahead, None)
    # A result or set_weight may have moved on to a batch before its pass.
    trained = [b for b in recent if call.trained and b.iteration is call.trained.iteration]
    if trained and not trained[0].trained:
        return trained[0]
    untrained = [batch for batch in recent if batch.awaits_pass(call.trained) and not batch.marked]
    return next(iter([*untrained, *trained, *(b for b in recent if b is call.current)]), None)


def _next_of(iteration: Iteration, use: Use) -> Choice | None:
    has_trained = iteration.recent is not None and iteration.recent.trained
    upcoming = iteration.waiting[0] if has_trained and iteration.waiting else None
    # Stored batches are never let go of, so only the pass will show whether the script moved on.
    if use is Use.WEIGHT and upcoming and not iteration.open and upcoming.marked and upcoming.held:
        return Choice(upcoming)
    # A script that fetches before its backward pass logs afterwards. A result of the next batch
    # would have shown itself by the marks.
    is_idle = iteration.open and not (iteration.fetched or iteration.background)
    if use in (Use.AVERAGE, Use.MEAN, Use.GATHER) and is_idle and upcoming and upcoming.followed:
        return None
    return iteration.next_in_use()


def _leaves_no_marks(batch: Batch, use: Use, last: Batch | None) -> bool:
    """Says whether the script may have moved on to this batch, although no mark has shown that."""
    iteration = batch.iteration
    if (last and iteration is last.iteration) or use is Use.GATHER:
        return True
    if not iteration.open and not (batch is iteration.waiting[0] and batch.held):
        return False
    if batch.followed and (iteration.shows_use or iteration.background):
        return False
    return batch.for_training if use.trains else iteration.background


def _unmarked(iterations: Sequence[Iteration], marked: Sequence[Batch]) -> list[Choice]:
    """Lists the new batches of other loaders that have no tensors, and may be in the loss too."""
    seen = {batch.iteration for batch in marked}
    found = (each.next_in_use() for each in iterations if each.open and each not in seen)
    return [c for c in found if c and c.batch.for_training and not c.batch.iteration.has_marks]


def _in_one_loss(call: Question, choices: Sequence[Choice]) -> Answer:
    choices = sorted(choices, key=lambda each: (each.batch.iteration.weighs, each.batch.serial))
    batch = choices[-1].batch
    for choice in choices:
        other = choice.batch
        # An earlier batch may live on in a running statistic, or in a recurrent state.
        is_earlier = other.trained and other.iteration is batch.iteration
        if other.iteration.weighs and not (is_earlier or other.is_like(batch)):
            return Answer(choices, advice.two_batches(batch, other))
        if objection := _if_blind(call, choice):
            return Answer(choices, objection)
    return Answer(choices)


def _unless_over(call: Question, choice: Choice) -> Answer | None:
    """Returns None if the call comes after the loop over that batch's loader."""
    use, batch, iteration = call.use, choice.batch, choice.batch.iteration
    answer = Answer([choice], _if_blind(call, choice))
    if use in (Use.STEP, Use.GATHER) or not iteration.may_end_with(batch):
        return answer
    if not choice.is_certain:
        return None if use is Use.WEIGHT else answer
    calls, is_recent = iteration.calls, batch is iteration.recent
    if iteration.recent is None:  # then the earlier batches, if there are any, have had no calls
        return answer if iteration.waiting and batch is iteration.waiting[0] else None
    if not is_recent:
        calls = calls.with_next_batch()
    if calls.fewest is None:  # the script has only ever used this batch
        return None if iteration.is_released or (use.trains and not batch.trained) else answer
    if calls.now[use] < calls.fewest[use] or _is_result_of(batch, call):
        return answer
    is_released = is_recent and iteration.is_released
    if calls.now[use] >= calls.most[use] or is_released or use is Use.WEIGHT:
        return None
    return answer._replace(objection=advice.end_of_loop(iteration) if _matters(batch) else None)


def _if_blind(call: Question, choice: Choice) -> str | None:
    """Objects unless all the batches that may be in use would give the same result."""
    use, batch, iteration = call.use, choice.batch, choice.batch.iteration
    if choice.is_certain or use is Use.WEIGHT or not (iteration.weighs or use is Use.GATHER):
        return None
    possible: list[Batch | None] = [iteration.recent or batch, *iteration.waiting]
    if use is not Use.GATHER and not iteration.open:
        possible.append(None)
    is_alike = batch.is_same_size if use is Use.MEAN else batch.is_like
    unlike = [each for each in possible if not is_alike(each)]
    return advice.untraced(iteration) if unlike and not _rows_show(call, batch, unlike) else None


def _rows_show(call: Question, batch: Batch, others: Sequence[Batch | None]) -> bool:
    """Says whether the loss has this batch's rows, which no share of the others has on any rank."""
    shapes = [_torch.output_shape(*edge) for edge in stored.reduced_by(call.roots)]
    if batch.iteration.background or {shape[0] for shape in shapes} != {max(batch.share.own, 1)}:
        return False
    theirs = {rows for each in others if each for rows in each.rows_on_ranks}
    is_split_evenly = all(each.rows_on_ranks for each in (batch, *others) if each)
    return is_split_evenly and any(others) and theirs.isdisjoint(batch.rows_on_ranks)


def _is_result_of(batch: Batch, call: Question) -> bool:
    """True if the call's value comes from this batch and no other, or is the loss of its pass."""
    is_marked = marks.sources_of(call.value) == (batch,)
    return is_marked or (batch.trained and _is_loss(call.value, call.loss))


def _is_loss(value: Any, loss: Tensor | None) -> bool:
    """Says whether `value` is that loss, or a dict with it. On a GPU this waits for both."""
    if isinstance(value, Mapping):
        return any(_is_loss(each, loss) for each in value.values())
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
    if loss is None or not is_number:
        return False
    number = value.item() if isinstance(value, Tensor) else float(value)
    return repr(number) == repr(loss.item())  # which, unlike ==, holds for NaN too


def _matters(batch: Batch) -> bool:
    return batch.iteration.weighs and not (batch.even and batch.declared is None)


def _may_be_trained_unseen(iteration: Iteration) -> bool:
    has_vanished = any(not (batch.marked or batch.held) for batch in iteration.waiting)
    unseen = iteration.may_be_stored or (iteration.used is not None and has_vanished)
    return unseen and iteration.weighs and iteration.uneven and not iteration.has_marks
