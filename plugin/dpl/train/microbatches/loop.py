"""Weights the backward calls inside one loop over microbatches, and notices misuse of that loop.

Each gradient is multiplied by its microbatch's fraction of this rank's weight as it arrives at its
parameter. So `p.grad` sums to the gradient of the mean over the rank's share, and the reduction
weights that like any other pass. Scaling the loss instead would scale a backward pass in stages
twice, and would miss a gradient that a `Function` injects.

Where the loss has a count of its own, weighting/microbatch_counts.py corrects that fraction.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train import graphs
from dpl.train.group import TrainingGroup
from dpl.train.loader.iteration import Batch
from dpl.train.weighting.backward_call import BackwardCall, is_parameter
from dpl.train.weighting.loss_terms import Head
from dpl.train.weighting.microbatch_counts import MicrobatchCounts


class MicrobatchLoop:
    """What one loop has done so far. It is kept until the next, to judge later calls."""

    def __init__(self, owner: TrainingGroup, batch: Batch, site: str) -> None:
        self._owner, self._batch, self._site = owner, batch.weight.batch, site
        self._thread = threading.current_thread()
        # Of the microbatch under way. The weight is None once the loop has ended.
        self.weight: float | None = None
        self.fraction: Tensor | float = 1.0
        self.is_filler = self._has_count = False
        self.counts = MicrobatchCounts(owner)
        self.parts = 0  # the microbatches that this rank runs, filler included
        # What the last backward call's loss has counted as a mean over. None if it was a sum.
        self.counted: Tensor | float | None = None
        self.communicator = ""  # names what makes the passes collective, if anything does
        # Told of the parameters that a backward call is about to reach.
        self.on_parameters: Callable[[list[Tensor]], None] | None = None
        self.calls = 0  # of backward()
        self.has_unused = False  # a microbatch has had no such call
        self.is_unfinished = False  # the script has left the loop after one
        self._scaled: set[Any] = set()  # the accumulating nodes that have a hook
        # For each optimizer, a parameter, and its gradient as the last call left it.
        self._left: list[tuple[weakref.ref[Tensor], tuple[int, int] | None]] = []

    @property
    def is_this_threads(self) -> bool:
        return threading.current_thread() is self._thread

    def begin(self, parts: int) -> None:
        """Starts on the rank's share. After a retry, the gradients are again as they first were."""
        self.parts, self._left = parts, []
        self.counts.begin()

    def begin_call(self, call: BackwardCall) -> bool:
        """Takes a call of backward() that is nested in no other. Says if it is one of this loop."""
        if not self.is_this_threads:
            return False
        if self.weight is None:
            self._check_late_call()
            return False
        self.check_gradients()
        self.calls += 1
        call.hooks.callback(self._note_gradients)
        return True

    def begin_microbatch(self, weight: float, fraction: float) -> None:
        self.weight, self.fraction, self._has_count = weight, fraction, False

    def weigh_call(self, call: BackwardCall, head: Head | None, is_sum: bool) -> None:
        """With a `head`, the microbatch is weighted by the count of its first call's loss."""
        assert self.weight is not None
        if head is not None and self._has_count:
            self.counts.add_call(head, call)
        elif head is not None:
            self._has_count = True
            self.counted, weight = self.counts.add_microbatch(head, self.weight, call)
            if self.weight and (isinstance(weight, Tensor) or weight != self.weight):
                self.fraction = weight * (self.fraction / self.weight)
        else:
            self.counted = self.weight
        if is_sum:
            self.counted = None
        self.scale_gradients(call)

    def scale_gradients(self, call: BackwardCall) -> None:
        """Leaves other leaves alone, such as the tensor at which the script has cut its graph."""
        is_whole = not isinstance(self.fraction, Tensor) and self.fraction == 1
        if is_whole and self.on_parameters is None and not self.counts.has_counts:
            return
        behind, steppers = graphs.leaves_behind(call.roots), self._owner.steppers
        reached = [(leaf, node) for leaf, node in behind if is_parameter(leaf, steppers)]
        parameters = [parameter for parameter, _ in reached]
        if self.on_parameters is not None:
            self.on_parameters(parameters)
        self.counts.reach(parameters)
        if is_whole:
            return
        nodes = [node for _, node in reached if node not in self._scaled]
        handles = [node.register_prehook(self._scale) for node in nodes]
        self._scaled.update(nodes)

        def unhook() -> None:
            self._scaled.difference_update(nodes)
            for handle in handles:
                handle.remove()

        call.hooks.callback(unhook)

    @no_compile
    def _scale(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor] | None:
        if (gradient := gradients[0]) is None:
            return None
        if isinstance(self.fraction, Tensor):
            return ((gradient * self.fraction).to(gradient),)
        # A mean over no terms is NaN, which no factor would remove.
        return (gradient * self.fraction if self.fraction else torch.zeros_like(gradient),)

    def _note_gradients(self) -> None:
        self._left = []
        for stepper in self._owner.steppers:
            replica = stepper.replica
            trained = (p for p in chain(replica.optimized, replica.shards) if p.grad is not None)
            if (first := next(trained, None)) is not None:
                self._left.append((weakref.ref(first), _stamp(first)))

    def check_gradients(self) -> None:
        if self._left and all(_stamp(parameter()) != stamp for parameter, stamp in self._left):
            raise DplError(
                f"the gradients were changed inside the loop over microbatches at {self._site}, "
                "where they are still a part of this rank's own. Call zero_grad() before that "
                "loop, and clip or unscale after it."
            )

    def check_finished(self) -> None:
        if self.is_unfinished:
            self.is_unfinished = False
            raise DplError(
                f"the loop over microbatches at {self._site} was left before its end, so the "
                "gradients are a part of this rank's own. Let it run to its end before step()."
            )

    def _check_late_call(self) -> None:
        has_unused, self.has_unused = self.has_unused, False
        if has_unused and self._owner.weight.batch == self._batch:
            raise DplError(
                f"backward() was called after the loop over microbatches at {self._site} had "
                "ended, as with list(batch) or a prefetcher. Call it inside that loop, where "
                "dpl knows each microbatch's weight."
            )


def _stamp(parameter: Tensor | None) -> tuple[int, int] | None:
    if parameter is None or (gradient := parameter.grad) is None:
        return None
    with _torch.ignoring_subclasses():  # or a bucket would take this for an edit
        return id(gradient), _torch.version(gradient)
