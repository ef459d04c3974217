"""Runs the loop over one batch's microbatches as a single pass, which is reduced once.

Each gradient is multiplied by its microbatch's fraction of this rank's weight as it arrives at its
parameter. So `p.grad` sums to the gradient of the mean over the rank's share, and the reduction
weights that like any other pass. Scaling the loss instead would scale a backward pass in stages
twice, and would miss a gradient that a `Function` injects.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dpl import _torch
from dpl.comm import world
from dpl.comm.builders import Allreduce
from dpl.comm.engine.call_site import call_site
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train import graphs
from dpl.train.group import TrainingGroup, training_group
from dpl.train.loader.iteration import Batch
from dpl.train.loader.tracker import tracker_for
from dpl.train.weighting import weights


class Microbatches:
    """This rank's microbatches of one batch. A loop over them leaves the whole batch's gradient."""

    def __init__(
        self, parts: list[Any], shares: Sequence[float], batch: Batch, group: world.Group | None
    ) -> None:
        """`shares` are the weights of the parts. A rank with no samples has filler as its parts."""
        self._parts, self._batch, self._group = parts, batch, group
        self._weights = () if batch.weight.filler else shares

    def __len__(self) -> int:
        return len(self._weights)

    @no_compile
    def __iter__(self) -> Iterator[Any]:
        weights.refuse_in_inner_loop("a second such loop", "Let the first one run to its end.")
        return self._run(call_site())

    @no_compile
    def _run(self, site: str) -> Iterator[Any]:
        owner, tracker = training_group(self._group), tracker_for(self._group)
        reducer = owner.reducer
        trains = torch.is_grad_enabled() and reducer is not None
        loop = tracker.microbatch_loop = MicrobatchLoop(owner, self._batch, site)
        count, total = self._count(owner, trains), sum(self._weights)
        with ExitStack() as stack:
            stack.enter_context(tracker.pinning(self._batch, trains))
            if trains:
                tracker.begin_pass(accumulating=False)
            if reducer is not None:
                one_pass = reducer.one_pass((), lambda: trains or loop.calls > 0)
                before_last = stack.enter_context(one_pass)
            try:
                for number in range(count):
                    if reducer is not None and number == count - 1:
                        before_last()
                    loop.is_filler, calls = number >= len(self), loop.calls
                    loop.weight = 0.0 if loop.is_filler else self._weights[number]
                    loop.fraction = loop.weight / total if total else 0.0
                    yield self._parts[-1 if loop.is_filler else number]
                    loop.has_unused |= trains and loop.weight > 0 and loop.calls == calls
                loop.check_gradients()
            except BaseException:
                loop.is_unfinished = loop.calls > 0
                raise
            finally:
                loop.weight = None
                self._batch.iteration.has_had_pass |= loop.calls > 0

    def _count(self, owner: TrainingGroup, trains: bool) -> int:
        """Returns how many parts to yield. Those beyond this rank's own are filler."""
        if any(stepper.replica.inventory.sharded for stepper in list(owner.steppers.values())):
            # Under fully_shard every pass needs all ranks.
            most, scheduler = torch.tensor([len(self)], device="cpu"), owner.scheduler
            scheduler.run(Allreduce(scheduler, "fsdp", most, "max", "the loop over microbatches"))
            return int(most)
        # A GradScaler refuses to step until it has scaled a loss.
        needs_pass = trains and len(owner.steppers) > 0 and not self._batch.iteration.has_had_pass
        return max(len(self), int(needs_pass))


class MicrobatchLoop:
    """What one loop has done so far. It is kept until the next, to judge later calls."""

    def __init__(self, owner: TrainingGroup, batch: Batch, site: str) -> None:
        self._owner, self._batch, self._site = owner, batch.weight.batch, site
        self._thread = threading.current_thread()
        # Of the microbatch under way. The weight is None once the loop has ended.
        self.weight: float | None = None
        self.fraction, self.is_filler = 1.0, False
        self.calls = 0  # of backward()
        self.has_unused = False  # a microbatch has had no such call
        self.is_unfinished = False  # the script has left the loop after one
        self._scaled: set[Any] = set()  # the accumulating nodes that have a hook
        # For each optimizer, a parameter, and its gradient as the last call left it.
        self._left: list[tuple[weakref.ref[Tensor], tuple[int, int] | None]] = []

    @property
    def is_this_threads(self) -> bool:
        return threading.current_thread() is self._thread

    def before_backward(self, roots: Sequence[graphs.Root], hooks: ExitStack) -> None:
        """`hooks` is closed when that backward call returns."""
        if _torch.current_task() != -1:  # nested in another call, maybe on a thread of autograd's
            if self.weight is not None:
                self._scale_gradients(roots, hooks)
        elif self.is_this_threads and self.weight is None:
            self._check_late_call()
        elif self.is_this_threads:
            self.check_gradients()
            self.calls += 1
            hooks.callback(self._note_gradients)
            self._scale_gradients(roots, hooks)

    def _scale_gradients(self, roots: Sequence[graphs.Root], hooks: ExitStack) -> None:
        """Leaves other leaves alone, such as the tensor at which the script has cut its graph."""
        if self.fraction == 1:
            return
        leaves = [pair for pair in graphs.leaves_behind(roots) if pair[1] not in self._scaled]
        nodes = [node for leaf, node in leaves if self._is_parameter(leaf)]
        handles = [node.register_prehook(self._scale) for node in nodes]
        self._scaled.update(nodes)

        def unhook() -> None:
            self._scaled.difference_update(nodes)
            for handle in handles:
                handle.remove()

        hooks.callback(unhook)

    def _is_parameter(self, leaf: Tensor) -> bool:
        return isinstance(leaf, nn.Parameter) or any(leaf is p for p in self._optimized())

    @no_compile
    def _scale(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor] | None:
        if (gradient := gradients[0]) is None:
            return None
        # A mean over no terms is NaN, which no factor would remove.
        return (gradient * self.fraction if self.fraction else torch.zeros_like(gradient),)

    def _optimized(self) -> Iterator[Tensor]:
        for stepper in list(self._owner.steppers.values()):
            replica = stepper.replica
            yield from chain(replica.optimized, replica.local)

    def _note_gradients(self) -> None:
        self._left = []
        for stepper in list(self._owner.steppers.values()):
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
