"""Adds up the whole batch's loss, from the microbatches' losses weighted as their gradients were.

Nothing here waits for a GPU. The arithmetic is done once, after the last microbatch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dpl.comm import world
from dpl.train.gradients.pending_scale import Scalar
from dpl.train.microbatches.loop import MicrobatchLoop
from dpl.train.sums import sum_over_ranks
from dpl.train.weighting import counts


class BatchLoss:
    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._counts: list[Scalar | None] = []  # None for a loss that is a sum
        self._sums: Tensor | None = None  # of the weighted losses and of the counts, on all ranks

    def add(self, loss: Tensor, loop: MicrobatchLoop) -> None:
        if loop.weight:  # filler has weight 0
            self._losses.append(loss.reshape(()).to(world.device(), torch.float64, copy=True))
            self._counts.append(loop.counted)

    def reset(self) -> None:
        self._losses, self._counts = [], []

    def add_up(self, over_ranks: Callable[[Tensor], object]) -> None:
        over_ranks(sums := self._own_sums())
        self._sums = sums

    def of_whole_batch(self, group: world.Group | None) -> Tensor:
        if self._sums is None:  # the pass had no round, or the ranks carried different things in it
            self._sums = sum_over_ranks(self._own_sums(), "average", group)
        terms, count = self._sums.unbind()
        return terms / counts.unless_zero(count, 1)  # a sum has no count

    def _own_sums(self) -> Tensor:
        if not self._losses:
            return counts.on_device([0, 0])
        weights = counts.on_device([1 if each is None else each for each in self._counts])
        losses = torch.stack(self._losses).masked_fill_(weights == 0, 0)  # means over nothing
        count = weights.sum()
        if of_sums := sum(each is None for each in self._counts):
            count -= of_sums
        return torch.stack([losses.dot(weights), count])
