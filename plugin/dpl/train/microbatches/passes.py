"""Runs the loop over one batch's microbatches as a single pass, which is reduced once.

Each backward call in the loop starts from its microbatch's fraction of this rank's weight, as if
the script had multiplied its loss by that. So `p.grad` sums to the gradient of the mean over the
rank's share, and the reduction weights that like any other pass.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.builders import Allreduce, gather_objects
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import Header
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train import weights
from dpl.train.gradients.reducer import Reducer, existing_reducer
from dpl.train.loader.iteration import Batch, Iteration
from dpl.train.loader.tracker import tracker_for
from dpl.train.weights import inner_loop


class Microbatches:
    """This rank's microbatches of one batch. A loop over them leaves the whole batch's gradient."""

    def __init__(
        self, parts: list[Any], shares: Sequence[float], batch: Batch, group: world.Group | None
    ) -> None:
        """`shares` are the weights of the parts."""
        # Filler is held though it is never yielded: a batch counts as in use while its data lives.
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
        _wrap_backward()
        reducer = existing_reducer(self._group)
        trains = torch.is_grad_enabled() and reducer is not None
        loop = _thread.loop = _Loop(self._batch.weight.batch, self._group, reducer, site)
        inner_loop.unfinished, total = None, sum(self._weights)
        passes_to_make = list(zip(self._parts, self._weights, strict=False))
        if loop.in_lockstep:
            most, spare = _even_out(len(self), self._parts, self._group)
            passes_to_make += [(spare, 0.0)] * (most - len(self))
        with ExitStack() as stack:
            stack.enter_context(tracker_for(self._group).pinning(self._batch))
            if trains:
                weights.begin_pass(self._group, accumulating=False)
            if reducer is not None:
                one_pass = reducer.one_pass((), lambda: trains or loop.passes > 0)
                before_last = stack.enter_context(one_pass)
            try:
                for number, (part, weight) in enumerate(passes_to_make, 1):
                    if reducer is not None and number == len(passes_to_make):
                        before_last()
                    # A rank at weight 0 makes its passes, and the reduction leaves them out.
                    loop.fraction = weight / total if total else 1 / len(passes_to_make)
                    inner_loop.weight, passes = weight, loop.passes
                    yield part
                    loop.has_unused |= trains and weight > 0 and loop.passes == passes
                loop.check_gradients()
            except BaseException:
                inner_loop.unfinished = site if loop.passes else None
                raise
            finally:
                loop.fraction = inner_loop.weight = None
        if trains:
            _prepare_scalers(self._batch.iteration, has_passed=bool(passes_to_make))


def _even_out(count: int, parts: list[Any], group: world.Group | None) -> tuple[int, Any]:
    """Collective: returns the most microbatches on any rank, and one that this rank can repeat."""
    scheduler = world.scheduler_of(group)
    largest = torch.tensor([count, not parts, scheduler.rank if parts else -1], device="cpu")
    scheduler.run(Allreduce(scheduler, "fsdp", largest, "max", "the loop over microbatches"))
    most, some_have_none, lender = largest.tolist()
    spare = parts[-1] if parts else None
    if some_have_none and most:
        header = Header("fsdp", "filler")
        lent = gather_objects(scheduler, header, spare, scheduler.rank == lender)[lender]
        spare = spare if parts else lent
    return most, spare


class _Loop:
    """What one loop has done so far. It is kept until the next, to judge later backward calls."""

    def __init__(
        self, batch: str, group: world.Group | None, reducer: Reducer | None, site: str
    ) -> None:
        self.fraction: float | None = None  # of the microbatch under way
        self.passes = 0
        # Under fully_shard every pass needs all ranks, so those with fewer repeat one at weight 0.
        self.in_lockstep = reducer is not None and any(
            stepper.drift.replica.inventory.sharded for stepper in list(reducer.steppers.values())
        )
        self.has_unused = False  # a microbatch has had no backward call
        self._batch, self._group, self._reducer, self._site = batch, group, reducer, site
        # For each optimizer, a parameter, and its gradient as the last pass left it.
        self._left: list[tuple[weakref.ref[Tensor], tuple[int, int] | None]] = []

    def backward(self, run: Callable[..., Any], roots: Sequence[Tensor | None]) -> Any:
        """`run` takes the gradients of the graph's roots."""
        if self.fraction is None:
            self._check_late_pass()
            return run(roots)
        self.check_gradients()
        self.passes += 1
        # A mean over no terms is NaN, which no factor would remove. FSDP's reduction drops it.
        if not (self.fraction or self.in_lockstep):
            return ()
        result = run(tuple(each if each is None else each * self.fraction for each in roots))
        self._left = [(weakref.ref(p), _stamp(p)) for p in self._some_with_gradients()]
        return result

    def _some_with_gradients(self) -> Iterator[Tensor]:
        for stepper in list(self._reducer.steppers.values()) if self._reducer else ():
            replica = stepper.drift.replica
            trained = (p for p in chain(replica.optimized, replica.shards) if p.grad is not None)
            if (first := next(trained, None)) is not None:
                yield first

    def check_gradients(self) -> None:
        if self._left and all(_stamp(parameter()) != stamp for parameter, stamp in self._left):
            raise DplError(
                f"the gradients were changed inside the loop over microbatches at {self._site}, "
                "where they are still a part of this rank's own. Call zero_grad() before that "
                "loop, and clip or unscale after it."
            )

    def _check_late_pass(self) -> None:
        if self.has_unused and world.is_initialized():
            self.has_unused = False
            if weights.current(self._group).batch == self._batch:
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


class _Thread(threading.local):
    loop: _Loop | None = None


_thread = _Thread()


@cache
def _wrap_backward() -> None:
    """The script's loss is out of reach, and scaling each gradient would cost a copy."""

    def backward(run: Callable[..., Any], roots: Sequence[Tensor | None]) -> Any:
        nested = _torch.current_task() != -1  # as under reentrant checkpointing
        return run(roots) if nested or _thread.loop is None else _thread.loop.backward(run, roots)

    _torch.wrap_backward(backward)


_prepared: "weakref.WeakSet[Iteration]" = weakref.WeakSet()


def _prepare_scalers(iteration: Iteration, has_passed: bool) -> None:
    """A GradScaler refuses to step until it has scaled a loss, and this rank may have had none."""
    if not has_passed and iteration not in _prepared:
        for each in gc.get_objects():
            if issubclass(type(each), torch.amp.GradScaler):
                each.scale(torch.zeros((), device=world.device()))
    _prepared.add(iteration)
