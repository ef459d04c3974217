"""Gives a group the weight of the batch in use, or the one that the script has declared instead.

tracker.py decides which batch that is.
"""

from collections import deque
from typing import Any, NamedTuple

import torch

from dpl.errors import DplError
from dpl.train.group import TrainingGroup, Weight
from dpl.train.loader import advice
from dpl.train.loader.iteration import Batch, Iteration
from dpl.train.weighting import weights


class _Declaration(NamedTuple):
    """A call of set_weight. It comes before the pass that shows which batch it was meant for."""

    batch: Batch | None  # that was taken to be in use
    n: float  # as the script gave it, which on filler is not this rank's weight
    weight: Weight
    only_for: Batch | None = None  # see `note_fetch`


class BatchWeight:
    def __init__(self, owner: TrainingGroup) -> None:
        self._owner, self._group, self._scheduler = owner, owner.group, owner.scheduler
        self._size = owner.scheduler.size
        self.in_use: Batch | None = None
        self._outside = owner.weight  # the weight where no batch gives one
        self._declared: _Declaration | None = None  # since the last pass
        # The batch of each pass, or None where it had none that gives a weight.
        self.of_step: deque[Batch | None] = deque(maxlen=256)  # a script may never call step()
        self._of_last_step: list[Batch] = []

    @property
    def weighed(self) -> Batch | None:
        """The batch in use, unless its loader leaves the weights to the script."""
        return self.in_use if self.in_use and self.in_use.iteration.weighs else None

    @property
    def is_even_outside(self) -> bool:
        return self._outside.own * self._size == self._outside.total

    def use(self, batch: Batch | None) -> None:
        self.in_use, weight = batch, self._outside
        if batch is not None and batch.iteration.weighs and not batch.unsure:
            weight = batch.declared or batch.weight
        elif batch is not None and batch.iteration.weighs:
            # As on a rank that cannot tell the batch, wherever that makes no difference.
            even = Weight(1, self._size) if batch.even else None
            weight = (batch.declared or even or batch.weight)._replace(batch="")
        elif batch is not None and not batch.iteration.background:
            weight = weight._replace(batch=batch.weight.batch)
        tracker = self._owner.tracker  # a loop may outlast shutdown(), and the next init()
        if tracker and tracker.weight is self and not self._scheduler.broken:
            self._owner.assign(weight)

    # set_weight.

    def declare(self, n: float, weight: Weight) -> None:
        if batch := self.weighed:
            batch.declared = weight._replace(batch=batch.weight.batch)
        else:
            self._outside = weight._replace(batch="")
        self._declared = _Declaration(batch, n, weight)
        self.use(self.in_use)

    def note_fetch(self, loop: Iteration, in_graph: Batch | None) -> None:
        """A weight that was declared outside, or in this loop, was not meant for the new batch.

        It may have been for a stored one, `in_graph`, which still waits for its backward pass.
        """
        if (made := self._declared) is None or made.only_for:
            return
        if made.batch is None:
            self._declared = made._replace(only_for=in_graph) if in_graph else None
        elif made.batch.iteration is loop:
            self._declared = None

    def note_end(self, loop: Iteration) -> None:
        """A weight that was declared in this loop was not meant for any later pass."""
        if (made := self._declared) and made.batch and made.batch.iteration is loop:
            self._declared = None

    def _move(self, made: _Declaration, to: Batch | None) -> None:
        """Gives set_weight's weight to the batch that the pass has shown to be in use."""
        given_to, n, weight = made.batch, made.n, made.weight
        owners = {each.iteration.owner for each in (given_to, to) if each}
        if to is given_to or len(owners) > 1:  # then it was for a validation batch
            return
        if any(each and not each.share.fills(self._size) for each in (given_to, to)):
            own = 0.0 if to and to.weight.filler else n
            weight = weight._replace(own=own, total=weights.total_of(own, self._group))
        if given_to:
            given_to.declared = None
        if to:
            to.declared = to.weight._replace(own=weight.own, total=weight.total)
        else:
            self._outside = Weight(weight.own, weight.total)
        self.use(to or self.in_use)

    # Passes and steps.

    def note_pass(self, batch: Batch | None) -> bool:
        """May be collective. Returns whether the pass has the script's own weight."""
        weighed = batch if batch and batch.iteration.weighs else None
        self.of_step.append(weighed)
        made, self._declared = self._declared, None
        if made and made.only_for not in (None, batch):
            made = None
        if made:
            self._move(made, to=weighed)
        return bool(weighed.declared if weighed else made)

    def note_step(self) -> None:
        self._of_last_step = list(filter(None, self.of_step))
        self.of_step.clear()

    def closure_loss(self, loss: Any) -> Any:
        """Collective: averages the loss under the weights of the last step's batches."""
        batches = self._of_last_step
        if not batches or batches[-1].iteration.open or batches[-1].iteration.behind:
            return weights.average(loss, group=self._group)
        first = batches[0]
        alike = all(b is first or (b.is_like(first) and not b.declared) for b in batches)
        weight = (first.declared or first.weight) if alike else self._outside
        mean = weights.weighted_mean(loss, weight.own, self._group)
        if not alike:
            # The loss is right if the closure has averaged it, and then the ranks' values agree.
            differs = not torch.as_tensor(mean).allclose(torch.as_tensor(loss), rtol=1e-6)
            if weights.total_of(float(differs), self._group):
                raise DplError(advice.closure_over(batches[-1].iteration))
        return mean
