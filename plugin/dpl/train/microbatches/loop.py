"""Weights the backward calls inside one loop over microbatches, and notices misuse of that loop.

Each microbatch's gradient counts by its fraction of this rank's weight: see weighting/incoming.py.
So `p.grad` sums to the gradient of the mean over the rank's share, and the reduction weights that
like any other pass.

Where the loss has a count of its own, weighting/microbatch_counts.py corrects that fraction.
"""

import threading
import weakref
from itertools import chain

from torch import Tensor

from dpl import _torch
from dpl.errors import DplError
from dpl.train.gradients.pending_scale import is_same
from dpl.train.gradients.reducer import Backward
from dpl.train.group import TrainingGroup
from dpl.train.loader.iteration import Batch
from dpl.train.losses.loss_terms import Head
from dpl.train.weighting.backward_call import BackwardCall
from dpl.train.weighting.counts import plain_if_on_cpu
from dpl.train.weighting.earlier_gradients import EarlierGradients
from dpl.train.weighting.microbatch_counts import MicrobatchCounts

# A fraction on a GPU may be 0, unknown to the host. Adding this number makes it a safe divisor.
_NEXT_TO_NOTHING = 2.0**-60


class MicrobatchLoop:
    """What one loop has done so far. It is kept until the next, to judge later calls."""

    def __init__(self, owner: TrainingGroup, batch: Batch, site: str) -> None:
        self._owner, self._batch, self._site = owner, batch.weight.batch, site
        self._thread = threading.current_thread()
        # Of the microbatch under way. The weight is None once the loop has ended.
        self.weight: float | None = None
        self.fraction: Tensor | float = 1.0
        self.is_filler = self._has_count = False
        self.earlier = EarlierGradients(owner)
        self.counts = MicrobatchCounts(owner, self.earlier)
        self.may_retry = False
        self.parts = 0  # the microbatches that this rank runs, filler included
        # What the last backward call's loss has counted as a mean over. None if it was a sum.
        self.counted: Tensor | float | None = None
        self.communicator = ""  # names what makes the passes collective, if anything does
        # A forward pass has made a collective, such as batch norm's, that sends gradients back.
        self.carries_gradients = False
        # Such gradients must have their weights before they reach another rank. Each rank has a
        # single microbatch then, so its loss is weighted as on a dpl.DataLoader's share.
        self.is_one_pass = False
        self.calls = 0  # of backward()
        self.has_unused = False  # a microbatch has had no such call
        self.is_unfinished = False  # the script has left the loop after one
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
        self.is_one_pass |= self.carries_gradients and not self.calls
        self.calls += 1
        call.hooks.callback(self._end_call)
        return True

    def begin_microbatch(self, weight: float, fraction: float) -> None:
        self.weight, self.fraction, self._has_count = weight, fraction, False

    def weigh_call(self, call: BackwardCall, head: Head | None, is_sum: bool) -> None:
        """With a `head`, the microbatch is weighted by the count of its first call's loss."""
        assert self.weight is not None
        if head is not None and self.is_one_pass:
            self.counted = self.weight
            if head.means and not head.is_by_sample(self.weight):  # as dpl.average would count it
                excess = plain_if_on_cpu(head.means[0].weight) - self.weight
                self.counted = self.weight + excess * head.has_one_count()
        elif head is not None and self._has_count:
            self.counts.add_call(head, call)
        elif head is not None:
            self._has_count = True
            self.counted, weight = self.counts.add_microbatch(head, self.weight, call)
            if self.weight and (isinstance(weight, Tensor) or weight != self.weight):
                self.fraction = weight * (self.fraction / self.weight)
                if isinstance(self.fraction, Tensor):
                    self.fraction += _NEXT_TO_NOTHING
        else:
            self.counted = self.weight
        if is_sum:
            self.counted = None

    @property
    def needs_parameters(self) -> bool:
        """Says whether it matters which parameters the next backward call reaches."""
        return self.may_retry or self.counts.has_counts or not is_same(self.fraction, 1)

    def keep_earlier(self, parameters: dict[int, Tensor]) -> None:
        """Takes a backward call's parameters by id, before the call changes their gradients."""
        if self.may_retry or self.counts.has_counts:
            new = parameters.keys() - self.earlier.reached.keys()
            self.earlier.keep(list(map(parameters.__getitem__, new)))

    def end(self) -> None:
        """Lets go of the parameters, since this record is kept."""
        self.weight, self._left = None, []
        self.earlier.clear()

    def _end_call(self) -> None:
        # HELD means that further microbatches follow.
        if (reducer := self._owner.reducer) and reducer.backward is Backward.HELD:
            for gradients in reducer.sets.all():
                gradients.pending.copy_adopted()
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
