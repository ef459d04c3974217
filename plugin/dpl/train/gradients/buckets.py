"""Overlaps the all-reduce with backward, in buckets as DDP does, where that saves time.

A bucket reduces a *copy* of its gradients, and gives the result to the same tensors.
Whether it may is decided at the end of the pass: another rank may never fill that bucket, or a
gradient may change after it was copied (see edits.py). Whatever is left then is reduced from
`p.grad`, so buckets affect speed and never correctness.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import _native, cuda, tensors
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.events import Mark
from dpl.train import layout_cache
from dpl.train.gradients import edits, fusion
from dpl.train.gradients.agreement import Layout, Sparse, Storage

# The last bucket cannot overlap, so it should be a small part of the whole. Each one also costs a
# round trip, so it should not be tiny.
_BUCKETS_WANTED = 16
_LEAST_BYTES = 512 << 10
_MOST_BYTES = 32 << 20
# CUDA's kernels add in another order when a tensor starts off such a border. A gradient may lie in
# a bucket on one rank and in memory of its own on another, and both must give the same bits.
_ALIGNMENT_BYTES = 256


def plan(kinds: Sequence[Hashable], sizes: Sequence[int]) -> list[list[int]]:
    """Splits the indices into buckets of one kind, last index first, as backward reaches them."""
    target = min(max(sum(sizes) // _BUCKETS_WANTED, _LEAST_BYTES), _MOST_BYTES)
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index in reversed(range(len(sizes))):
        members, filled = filling.pop(kinds[index], ([], 0))
        if sizes[index] >= target and filled >= _LEAST_BYTES:
            members, filled = [], 0  # those need not wait for it, as for an embedding at the end
        if not members:
            buckets.append(members)
        members.append(index)
        if filled + sizes[index] < target:
            filling[kinds[index]] = members, filled + sizes[index]
    return buckets


class Bucket:
    def __init__(
        self, channel: Hashable, slots: list[int], parameters: list[Tensor], storages: list[Storage]
    ) -> None:
        self.slots, self.parameters, self._storages = slots, parameters, storages
        self.missing = set(map(id, parameters))
        self.operation: Operation | None = None
        # After a wasted transfer it only watches, until a pass leaves its gradients alone.
        self.held_back = False
        self._dtype, self._device = fusion.gradient_dtype(parameters[0]), parameters[0].device
        self._on_gpu = not parameters[0].is_cpu
        self._shapes = [parameter.shape for parameter in parameters]
        border = _ALIGNMENT_BYTES // self._dtype.itemsize if self._on_gpu else 1
        padded = (shape.numel() + -shape.numel() % border for shape in self._shapes[:-1])
        self._starts = list(accumulate(padded, initial=0))
        self._length = self._starts[-1] + self._shapes[-1].numel()
        self._header = Header(channel, "bucket", (("length", self._length), ("dtype", self._dtype)))
        self._fitting_layout: int | None = None
        self._memory: list[Tensor] = []  # a flat tensor, then a view of it for each gradient
        self._watch: edits.EditWatch | None = None
        self._share = 0.0
        self._writers: dict[int, torch.cuda.Stream] = {}

    def receive(self, parameter: Tensor) -> None:
        """Counts a gradient in. On a GPU its hook runs on the stream that its forward used."""
        self.missing.discard(id(parameter))
        if self._on_gpu:
            stream = cuda.current_stream(self._device)
            self._writers[id(stream)] = stream

    def launch(
        self,
        scheduler: GroupScheduler,
        newest: Tensor,
        share: float,
        compression: torch.dtype | None,
    ) -> None:
        """Copies the gradients and starts their all-reduce. `newest` got its gradient last."""
        if self._memory and _torch.may_have_outside_alias(self._memory):
            self._memory = []  # the last result lives on, in `p.grad` or in what the script kept
        gradients, last = layout_cache.gradients_of(self.parameters), newest.grad
        if last is None or not (self._fit(gradients) and edits.can_watch(gradients, last)):
            return
        if not self.held_back:
            if len(self._writers) > 1:
                self._follow_writers(gradients)
            flat, *views = self._memory = self._memory or self._allocate()
            _torch.foreach_copy_(views, gradients)
            self.operation = scheduler.submit(
                Operation(
                    self._header,
                    lambda comm, _: fusion.reduce_dense(comm, [flat], share, compression),
                )
            )
        self._watch, self._share = edits.EditWatch(gradients), share

    def _follow_writers(self, gradients: list[Tensor]) -> None:
        stream = cuda.current_stream(self._device)
        for writer in self._writers.values():
            Mark(writer).precede(stream)
        for gradient in gradients:
            gradient.record_stream(stream)

    def _fit(self, gradients: list[Tensor | None]) -> bool:
        """Says whether the gradients are all there, and laid out as planned."""
        layout = _native.form_of(gradients)
        if layout is not None and layout == self._fitting_layout:
            return True
        fit = all(
            gradient is not None
            and fusion.storage_of(gradient) == storage
            and tensors.is_dense(gradient)
            and (gradient.shape, gradient.dtype, gradient.device)
            == (shape, self._dtype, self._device)
            for gradient, shape, storage in zip(
                gradients, self._shapes, self._storages, strict=True
            )
        )
        self._fitting_layout = layout if fit else None
        return fit

    @torch.inference_mode(False)
    def _allocate(self) -> list[Tensor]:
        flat = torch.zeros(self._length, dtype=self._dtype, device=self._device)
        views = (
            flat.as_strided(shape, fusion.strides_of(shape, storage), start).data
            for shape, storage, start in zip(
                self._shapes, self._storages, self._starts, strict=True
            )
        )
        return [flat, *views]

    def is_stale(self, share: float) -> bool:
        return self._watch is not None and (
            self._watch.saw_edits(layout_cache.gradients_of(self.parameters))
            or share != self._share
        )

    def deliver(self, scheduler: GroupScheduler) -> None:
        """Waits for the all-reduce, and puts its result into the gradients."""
        assert self.operation is not None and self._watch is not None
        scheduler.wait(self.operation)
        gradients, views = self._watch.gradients, self._memory[1:]
        if self._watch.all_new:  # nothing has used their memory, so it can change with no copy
            for gradient, view in zip(gradients, views, strict=True):
                gradient.data = view
        else:
            _torch.foreach_copy_(gradients, views)
        self.operation = None
        self.clear()

    def free_memory(self) -> None:
        if self.operation is None:
            self._memory = []

    def clear(self) -> None:
        if self.operation is not None:  # MPI may still write to the memory of a failed transfer
            self._memory = []
        if self._watch is not None:
            self._watch.end()
        self.operation = self._watch = None
        self._writers.clear()
        self.missing = set(map(id, self.parameters))


class Buckets:
    """The buckets of one set of parameters, planned for the gradients of the previous pass."""

    def __init__(self, name: Hashable) -> None:
        self._name = name
        self._planned_for: object = None
        self._all: list[Bucket] = []
        self.of: dict[int, Bucket] = {}  # by the parameter's id

    def slots(self) -> list[list[int]]:
        return [bucket.slots for bucket in self._all]

    def stale(self, share: float) -> tuple[int, ...]:
        return tuple(index for index, bucket in enumerate(self._all) if bucket.is_stale(share))

    def free_memory(self) -> None:
        for bucket in self._all:
            bucket.free_memory()

    def forget_plan(self) -> None:
        self._planned_for = None

    def expect_again(self) -> None:
        """Empties the buckets after a pass under no_sync()."""
        for bucket in self._all:
            if bucket.operation is None:
                bucket.clear()

    def settle(self, scheduler: GroupScheduler, stale: frozenset[int] | None) -> list[Bucket]:
        """Returns the buckets whose results are good, and empties the rest.

        It runs inside a matched operation, so that all ranks see the same buckets as done.
        """
        usable = []
        for index, bucket in enumerate(self._all):
            operation = bucket.operation
            bucket.held_back = stale is not None and index in stale
            reduced = operation is not None and operation.done and operation.error is None
            if reduced and stale is not None and not bucket.held_back:
                usable.append(bucket)
                continue
            if operation is not None:
                scheduler.withdraw(operation)
            bucket.clear()
        return usable

    def replan(
        self,
        comm: Communicator,
        parameters: list[Tensor],
        layout: Layout,
        fingerprint: int,
        left_out: list[int],
    ) -> None:
        if self._planned_for == (layout, fingerprint, left_out):
            return
        self._planned_for = layout, fingerprint, left_out
        slots = [
            slot
            for slot, storage in enumerate(layout)
            if storage is not None
            and not isinstance(storage, Sparse)
            and slot not in left_out
            and comm.backend_for(parameters[slot].device).overlaps
        ]
        kinds = [(parameters[s].device, fusion.gradient_dtype(parameters[s])) for s in slots]
        self._all = []
        for index, members in enumerate(plan(kinds, [parameters[s].nbytes for s in slots])):
            own = [slots[member] for member in members]
            storages = [layout[slot] for slot in own]
            self._all.append(
                Bucket((self._name, index), own, [parameters[s] for s in own], storages)
            )
        self.of = {id(p): bucket for bucket in self._all for p in bucket.parameters}
