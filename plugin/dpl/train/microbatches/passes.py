"""Runs the loop over one batch's microbatches as a single pass, which is reduced once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from dpl.comm import world
from dpl.comm.builders import Allreduce
from dpl.comm.engine.call_site import call_site
from dpl.comm.no_compile import no_compile
from dpl.train.group import TrainingGroup, training_group
from dpl.train.loader.iteration import Batch
from dpl.train.loader.tracker import tracker_for
from dpl.train.microbatches.loop import MicrobatchLoop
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
        loop.begin(count)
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
