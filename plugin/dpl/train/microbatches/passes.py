"""Runs the loop over one batch's microbatches as a single pass, which is reduced once."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dpl.comm import world
from dpl.comm.builders import Allreduce
from dpl.comm.engine.call_site import call_site
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train.group import TrainingGroup, training_group
from dpl.train.loader.fetch import Fetched
from dpl.train.loader.iteration import Batch
from dpl.train.loader.shares import Share
from dpl.train.loader.tracker import tracker_for
from dpl.train.microbatches import plan, retry
from dpl.train.microbatches.batch_loss import BatchLoss
from dpl.train.microbatches.loop import MicrobatchLoop
from dpl.train.microbatches.planner import Planner
from dpl.train.weighting import weights


class Microbatches:
    """This rank's microbatches of one batch. A loop over them leaves the whole batch's gradient."""

    def __init__(
        self,
        item: Fetched,
        batch: Batch,
        group: world.Group | None,
        planner: Planner,
        collate: Callable[[Share, Any], Fetched],
    ) -> None:
        """A rank with no samples has filler as its parts."""
        self._item, self._batch, self._group = item, batch, group
        self._planner, self._collate = planner, collate
        self._number = 0  # of the part under way

    @property
    def _share(self) -> Share | None:
        """The share as it is cut now, which a retry changes."""
        return self._item.samples.share if self._item.samples else None

    def __len__(self) -> int:
        return 0 if self._batch.weight.filler else len(self._item.part_weights)

    @no_compile
    def __iter__(self) -> Iterator[Any]:
        weights.refuse_in_inner_loop("a second such loop", "Let the first one run to its end.")
        return self._run(call_site())

    @no_compile
    def _run(self, site: str) -> Iterator[Any]:
        with self._as_one_pass(site) as (_, parts):
            yield from parts()

    @no_compile
    def backward(
        self, loss_fn: Callable[[Any], Tensor], *, scaler: torch.amp.GradScaler | None = None
    ) -> Tensor:
        """Runs forward and backward on each microbatch, and survives running out of memory.

        Collective. A rank that runs out of memory puts its gradients and the model's buffers back,
        and begins its share again in smaller microbatches. It keeps that limit for later batches.

        Args:
            loss_fn: Takes a microbatch and returns its loss. A retry calls it again on the same
                samples. If it calls `backward()` itself, it returns the loss detached.
            scaler: Scales each loss for its backward pass.

        Returns:
            The whole batch's loss, not scaled: a float64 tensor on `dpl.device()`, the same on all
            ranks.

        Example:
            for batch in dpl.MicrobatchLoader(dataset, 16):
                opt.zero_grad()
                loss = batch.backward(lambda part: loss_fn(model(part[0]), part[1]))
                opt.step()
        """
        weights.refuse_in_inner_loop("batch.backward()", "It runs that loop itself.")
        if not callable(loss_fn):
            raise TypeError(
                "batch.backward() takes a function from a microbatch to its loss, not a "
                f"{type(loss_fn).__name__}"
            )
        if not torch.is_grad_enabled():
            raise DplError("batch.backward() needs gradients. To evaluate, loop over the batch.")
        self._cut_again(only_if_finer=True)
        rollback, search = retry.Rollback(), retry.LimitSearch(self._planner)
        loss, extras = BatchLoss(), training_group(self._group).pass_extras
        try:
            extras["loss"] = loss.add_up
            with self._as_one_pass(call_site()) as (loop, parts):
                if world.size(self._group) < world.size():
                    loop.communicator = "a group= that may be for tensor parallelism"
                loop.may_retry = not loop.communicator
                while True:
                    try:
                        for part in parts():
                            loss.add(_backward(loss_fn, part, scaler, loop), loop)
                        break
                    except Exception as error:
                        if not retry.is_out_of_memory(error):
                            raise
                        search.failed(self._with_samples(), self._number, loop.communicator)
                    gc.collect()  # the failed pass may hold its activations in a cycle
                    rollback.restore()
                    loop.earlier.restore()
                    loss.reset()
                    self._cut_again()
        finally:
            del extras["loss"]
        search.announce(has_lengths=self._share is not None and self._share.lengths is not None)
        return loss.of_whole_batch(self._group)

    def _with_samples(self) -> Share | None:
        kept = self._item.samples
        return self._share if kept and kept.is_at_hand else None

    def _cut_again(self, only_if_finer: bool = False) -> None:
        """After a failure it always collates, since `loss_fn` may have changed the microbatches."""
        if (share := self._with_samples()) is None:
            return
        finer, kept = self._planner.cut_again(share), self._item.samples
        if kept and not (only_if_finer and finer.sizes == share.sizes):
            self._item = self._collate(finer, kept.samples())

    @contextmanager
    def _as_one_pass(
        self, site: str
    ) -> Iterator[tuple[MicrobatchLoop, Callable[[], Iterator[Any]]]]:
        """Yields the loop's record, and a function that goes through the parts from the first."""
        owner, tracker = training_group(self._group), tracker_for(self._group)
        reducer = owner.reducer
        trains = torch.is_grad_enabled() and reducer is not None
        loop = tracker.microbatch_loop = MicrobatchLoop(owner, self._batch, site)
        fewest = self._fewest_parts(owner, loop, trains)

        @no_compile
        def parts() -> Iterator[Any]:
            """Those beyond this rank's own are filler."""
            item, own = self._item, len(self)
            count, total = max(own, fewest), sum(item.part_weights[:own])
            loop.begin(count)
            if own and count > own and item.share.sizes:
                self._batch.repeated_rows = (count - own) * item.share.sizes[-1]
            if reducer is not None:
                reducer.hold()  # again, after a retry
            for number in range(count):
                if reducer is not None and number == count - 1:
                    before_last()
                loop.is_filler, calls = number >= own, loop.calls
                weight = 0.0 if loop.is_filler else item.part_weights[number]
                loop.begin_microbatch(weight, weight / total if total else 0.0)
                self._number = min(number, len(item.batch) - 1)
                with self._timed(owner, number):
                    yield item.batch[self._number]
                loop.has_unused |= trains and weight > 0 and loop.calls == calls
            loop.check_gradients()

        with ExitStack() as stack:
            stack.enter_context(tracker.pinning(self._batch, trains))
            if trains:
                tracker.begin_pass(accumulating=False)
            if reducer is not None:
                one_pass = reducer.one_pass((), lambda: trains or loop.calls > 0)
                before_last = stack.enter_context(one_pass)
                # Where a pass communicates, the ranks stay together anyway.
                syncs = any(stepper.syncs_batch_norm for stepper in owner.steppers)
                if trains and not (loop.communicator or syncs):
                    reducer.open_loop()
            try:
                yield loop, parts
                meets = trains and tracker.weighed_by_rows is not None
                loop.counts.before_reduction(meets)
            except BaseException:
                loop.is_unfinished = loop.calls > 0
                raise
            finally:
                loop.end()
                self._batch.iteration.needs_filler &= loop.carries_gradients or not loop.calls
        loop.counts.after_reduction()
        if trains and owner.scheduler.size == 1:  # whose passes end in no round
            for extra in list(owner.pass_extras.values()):
                extra(lambda _: None)

    def _timed(self, owner: TrainingGroup, number: int) -> AbstractContextManager[None]:
        """Times a microbatch by itself, where the cost of a pass is to be measured."""
        share = self._share
        if not (owner.balancer and self._planner.learns_pass_cost and share and number < len(self)):
            return nullcontext()
        assert share.sizes is not None and share.lengths is not None
        start, size = sum(share.sizes[:number]), share.sizes[number]
        tokens = plan.cost_of_cut(share.lengths[start:], [size], pass_cost=0)
        return owner.balancer.stopwatch.section((number, tokens))

    def _fewest_parts(self, owner: TrainingGroup, loop: MicrobatchLoop, trains: bool) -> int:
        """Returns how many parts this rank must run, if need be on filler."""
        if any(stepper.replica.inventory.sharded for stepper in owner.steppers):
            # Under fully_shard every pass needs all ranks.
            loop.communicator = "fully_shard"
            most, scheduler = torch.tensor([len(self)], device="cpu"), owner.scheduler
            scheduler.run(Allreduce(scheduler, "fsdp", most, "max", "the loop over microbatches"))
            return int(most)
        if any(stepper.syncs_batch_norm for stepper in owner.steppers):
            return int(trains)  # batch norm needs every rank
        # A GradScaler reduces what has stayed local only if all ranks have made such a pass.
        is_local = not all(each.syncing for each in owner.gradient_sets)
        needs_filler = is_local or self._batch.iteration.needs_filler
        return int(trains and len(owner.steppers) > 0 and needs_filler)


def _backward(
    loss_fn: Callable[[Any], Tensor],
    part: Any,
    scaler: torch.amp.GradScaler | None,
    loop: MicrobatchLoop,
) -> Tensor:
    calls = loop.calls
    loss = loss_fn(part)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        given = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn must return a loss, as a tensor of one element; got {given}")
    if loss.requires_grad or loop.calls == calls:  # or else `loss_fn` has called backward itself
        torch.autograd.backward(loss if scaler is None else scaler.scale(loss))
    return loss.detach()
