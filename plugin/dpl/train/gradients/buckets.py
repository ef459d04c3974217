"""Overlaps the all-reduce with backward, in buckets as DDP does, where that saves time.

A bucket reduces a *copy* of its gradients, and gives the result to the same tensors.
Whether it may is decided at the end of the pass: another rank may never fill that bucket, or a
gradient may change after it was copied (see edits.py). Whatever is left then is reduced from
`p.grad`, so buckets affect speed and never correctness.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import _native, cuda, kernels, tensors
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import Header, Operation, digest_of
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.events import Mark
from dpl.train import clipping, layout_cache
from dpl.train.gradients import edits, fusion
from dpl.train.gradients.agreement import Layout, Sparse, Storage
from dpl.train.gradients.pending_scale import PendingScale

# The last bucket cannot overlap, so it should be a small part of the whole. Each one also costs a
# round trip, so it should not be tiny.
_BUCKETS_WANTED = 16
_LEAST_BYTES = 512 << 10
_MOST_BYTES = 32 << 20
# On a GPU a bucket costs the host as long as NCCL takes for many megabytes, so it has fewer.
_GPU_BUCKETS_WANTED = 8
_GPU_LEAST_BYTES = 8 << 20
_GPU_MOST_BYTES = 128 << 20


def plan(kinds: Sequence[Hashable], sizes: Sequence[int], on_gpu: bool = False) -> list[list[int]]:
    """Splits the indices into buckets of one kind, last index first, as backward reaches them."""
    wanted, least, most = _BUCKETS_WANTED, _LEAST_BYTES, _MOST_BYTES
    if on_gpu:
        wanted, least, most = _GPU_BUCKETS_WANTED, _GPU_LEAST_BYTES, _GPU_MOST_BYTES
    target = min(max(sum(sizes) // wanted, least), most)
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index in reversed(range(len(sizes))):
        members, filled = filling.pop(kinds[index], ([], 0))
        if sizes[index] >= target and filled >= least:
            # The gradients so far need not wait for this large one, such as an embedding.
            members, filled = [], 0
        if not members:
            buckets.append(members)
        members.append(index)
        if filled + sizes[index] < target:
            filling[kinds[index]] = members, filled + sizes[index]
    return _merge_remainders(buckets, kinds, sizes, target // 2) if on_gpu else buckets


def _merge_remainders(
    buckets: list[list[int]], kinds: Sequence[Hashable], sizes: Sequence[int], least: int
) -> list[list[int]]:
    """Adds each bucket of less than `least` bytes to the one before, if that is of its kind."""
    merged = buckets[:1]
    for members in buckets[1:]:
        is_alike = kinds[members[0]] == kinds[merged[-1][0]]
        if is_alike and sum(layout_cache.pick(sizes, members)) < least:
            merged[-1] += members
        else:
            merged.append(members)
    return merged


class _Memory:
    """A flat tensor, and a view of it for each gradient."""

    def __init__(self, flat: Tensor, views: list[Tensor]) -> None:
        self.flat, self.views, self.places = flat, views, kernels.stream(views)
        self.stream = None if flat.is_cpu else cuda.current_stream(flat.device)  # allocated on
        self.count_users = _torch.counter_of_users(flat)
        self.own_users = self.count_users()


class Bucket:
    def __init__(
        self,
        channel: Hashable,
        slots: list[int],
        of_set: list[Tensor],
        storages: list[Storage],
        writers: dict[int, Any],
        pending: PendingScale,
    ) -> None:
        """`writers` has the streams that have made gradients in this pass. Buckets share it."""
        self.slots, self._of_set, self._storages = slots, of_set, storages
        self.parameters = parameters = layout_cache.pick(of_set, slots)
        self.can_reserve = False
        # True after an early all-reduce was wasted. The bucket then waits for the end of backward,
        # until a pass leaves its gradients unedited.
        self.held_back = False
        self._dtype, self.device = fusion.gradient_dtype(parameters[0]), parameters[0].device
        self.on_gpu = not parameters[0].is_cpu
        self._shapes = [parameter.shape for parameter in parameters]
        border = fusion.ALIGNMENT_BYTES // self._dtype.itemsize
        padded = (shape.numel() + -shape.numel() % border for shape in self._shapes[:-1])
        self._starts = list(accumulate(padded, initial=0))
        self._length = self._starts[-1] + self._shapes[-1].numel()
        self._is_padded = self._length != sum(shape.numel() for shape in self._shapes)
        self.header = Header(channel, "bucket", (("length", self._length), ("dtype", self._dtype)))
        self.nbytes = self._length * self._dtype.itemsize
        self.name = digest_of(self.header, None)  # the same on all ranks
        self.ids = frozenset(map(id, parameters))
        self._fitting_layout: int | None = None
        self._memory: _Memory | None = None
        self._writers, self._pending = writers, pending
        self._stream_number = cuda.stream_numbers(self.device) if self.on_gpu else int
        # What follows holds for one pass.
        self.missing = set(self.ids)
        self.tally = self.missing, writers, self._stream_number
        self.share = 0.0  # as it was when the bucket became full
        self.operation: Operation | None = None
        self.reserved = False
        self._watch: edits.EditWatch | None = None

    def receive(self, parameter: Tensor) -> bool:
        """Counts a gradient in, and says whether it has filled the bucket."""
        if not (missing := self.missing):
            return False
        missing.discard(id(parameter))
        # The hook runs on the stream that the parameter's forward pass used.
        if (number := self._stream_number()) not in self._writers:
            self._writers[number] = cuda.current_stream(self.device) if self.on_gpu else None
        return not missing

    def fresh_memory(self) -> _Memory:
        """Returns memory for a new result. The last may live on in `p.grad`, or in the script."""
        if (memory := self._memory) is None or memory.count_users() != memory.own_users:
            memory = self._memory = self._allocate()
        return memory

    def watch(self, newest: Tensor) -> None:
        """Watches the gradients for edits, if it can. `newest` got its gradient last."""
        if (watch := edits.prepare_watch(self.parameters, newest)) and self._fit(watch.gradients):
            self._watch = watch
            watch.begin()

    def submit(
        self, scheduler: GroupScheduler, newest: Tensor, compression: torch.dtype | None
    ) -> None:
        """Copies the gradients, and hands their all-reduce to the engine."""
        if self.held_back:
            self.watch(newest)
            return
        flat, share = self.fresh_memory().flat, self.share
        if self.write(newest, 1.0, cuda.current_stream(self.device) if self.on_gpu else None):
            self.operation = scheduler.submit(
                Operation(
                    self.header,
                    lambda comm, _: fusion.reduce_dense(comm, [flat], share, compression),
                )
            )

    def write(self, newest: Tensor | None, factor: float, stream: torch.cuda.Stream | None) -> bool:
        """Copies the gradients, times `factor`, and watches them. Says whether it could."""
        watch = None if self.missing else edits.prepare_watch(self.parameters, newest)
        if not (watch and (memory := self._memory) and self._fit(watch.gradients)):
            return False
        if stream is not None:
            if stream is not memory.stream:
                memory.flat.record_stream(stream)
            if self._writers.keys() != {stream.cuda_stream}:
                self._follow_writers(watch.gradients, stream)
        _torch.foreach_copy_(memory.views, watch.gradients)
        if isinstance(pending := self._pending.factor, Tensor) and factor:
            clipping.scale_gradients([memory.flat], pending * factor)
        else:
            tensors.weigh(memory.flat, factor and factor * float(pending))
        self._watch = watch
        watch.begin()
        return True

    def _follow_writers(self, gradients: list[Tensor], stream: torch.cuda.Stream) -> None:
        for writer in self._writers.values():
            Mark(writer).precede(stream)
        for gradient in gradients:
            gradient.record_stream(stream)

    def _fit(self, gradients: list[Any]) -> bool:
        """Says whether the gradients are all there, and laid out as planned."""
        layout = _native.form_of(gradients)
        if layout is not None and layout == self._fitting_layout:
            return True
        fit = all(
            gradient is not None
            and fusion.storage_of(gradient) == storage
            and tensors.is_dense(gradient)
            and (gradient.shape, gradient.dtype, gradient.device)
            == (shape, self._dtype, self.device)
            for gradient, shape, storage in zip(
                gradients, self._shapes, self._storages, strict=True
            )
        )
        self._fitting_layout = layout if fit else None
        return fit

    @torch.inference_mode(False)
    def _allocate(self) -> _Memory:
        flat = torch.zeros(self._length, dtype=self._dtype, device=self.device)
        views = [
            flat.as_strided(shape, fusion.strides_of(shape, storage), start).data
            for shape, storage, start in zip(
                self._shapes, self._storages, self._starts, strict=True
            )
        ]
        return _Memory(flat, views)

    def is_stale(self, share: float) -> bool:
        """Says whether this rank's part of the result is not, or would not have been, valid."""
        if self._watch is None:
            return self.reserved or self.held_back
        return self._watch.end() or share != self.share

    def deliver(self, scheduler: GroupScheduler) -> None:
        """Puts the result into the gradients. The caller has waited for a reserved all-reduce."""
        assert self._watch is not None and self._memory is not None
        if self.operation is not None:
            scheduler.wait(self.operation)
        gradients, views = self._watch.gradients, self._memory.views
        if self._watch.all_new:  # nothing has used their memory, so it can change with no copy
            _native.set_each(gradients, "data", views)
        else:
            if self._dtype.is_complex:  # the call for lists cannot write to a conjugate view
                for gradient, view in zip(gradients, views, strict=True):
                    gradient.copy_(view)
            else:
                _torch.foreach_copy_(gradients, views)
            fusion.align(self.parameters, self._of_set)
        self.operation, self._watch, self.reserved = None, None, False
        self.missing |= self.ids

    def reduce_late(
        self, comm: Communicator, late: list[Tensor], share: float, compression: torch.dtype | None
    ) -> None:
        """Reduces the gradients as they would have gone early, inside a matched operation.

        The order in which MPI and NCCL add depends on where a value lies. This way, the first step
        after resuming has the bits that it would have had.
        """
        # After a new plan, some of them may have come in a bucket of the old one.
        if len(late) == 1 or len(late) < len(self.slots):
            fusion.reduce_dense(comm, late, share, compression)
            return
        memory = self._allocate()
        tensors.copy_each(memory.views, late)
        fusion.reduce_dense(comm, [memory.flat], share, compression)
        tensors.copy_each([gradient.data for gradient in late], memory.views)

    def gradients_as_one(self) -> tuple[Tensor, bool] | None:
        """Returns the gradients as one flat tensor, and whether scaling that tensor scales them.

        It does if it is their own memory and has no padding, which a factor of NaN would spoil.
        Returns None if one of them is missing, sparse, or of another kind than planned.
        """
        gradients, memory = layout_cache.gradients_of(self.parameters), self._memory
        if self._fit(gradients):
            if memory and kernels.stream(gradients) == memory.places:
                return memory.flat, not self._is_padded
        elif not all(
            g is not None and (g.is_sparse, g.shape, g.dtype) == (False, shape, self._dtype)
            for g, shape in zip(gradients, self._shapes, strict=True)
        ):
            return None
        is_busy = self.reserved or self.operation is not None
        memory = self._allocate() if is_busy else self.fresh_memory()
        tensors.copy_each(memory.views, gradients)
        return memory.flat, False

    def has_watch(self) -> bool:
        return self._watch is not None

    def end_watch(self) -> None:
        if self._watch is not None:
            self._watch.end()

    def free_memory(self) -> None:
        if self.operation is None and not self.reserved:
            self._memory = None

    def clear(self) -> None:
        if self.operation is not None or self.reserved:  # a transfer may still write to the memory
            self._memory = None
        self.end_watch()
        self.operation = self._watch = None
        self.reserved = False
        self.missing |= self.ids


class Buckets:
    """The buckets of one set of parameters, planned for the gradients of the previous pass."""

    def __init__(self, name: Hashable, pending: PendingScale) -> None:
        self.name, self._pending = name, pending
        self.all: list[Bucket] = []
        self.of: dict[int, Bucket] = {}  # by the parameter's id
        self.tallies: dict[int, _native.Tally] = {}  # likewise
        self._unbucketed: list[int] = []  # slots
        self._writers: dict[torch.device, dict[int, Any]] = defaultdict(dict)

    def end_watches(self) -> None:
        for bucket in self.all:
            bucket.end_watch()

    def stale(self, share: float) -> tuple[int, ...]:
        return tuple([i for i, bucket in enumerate(self.all) if bucket.is_stale(share)])

    def unchecked_slots(self, stale: tuple[int, ...]) -> list[int] | None:
        """Lists the slots in no bucket, if all buckets hold their gradients just as planned."""
        is_checked = self.all and not stale and all(map(Bucket.has_watch, self.all))
        return self._unbucketed if is_checked else None

    def slots_outside(self, buckets: list[Bucket]) -> list[int]:
        others = [bucket.slots for bucket in self.all if bucket not in buckets]
        return sorted(chain(self._unbucketed, *others)) if others else self._unbucketed

    def free_memory(self) -> None:
        for bucket in self.all:
            bucket.free_memory()

    def expect_again(self) -> None:
        """Empties the buckets after a pass under no_sync()."""
        for bucket in self.all:
            if bucket.operation is None and not bucket.reserved:
                bucket.clear()

    def settle(self, scheduler: GroupScheduler, stale: frozenset[int] | None) -> list[Bucket]:
        """Returns the buckets whose results are good, and empties the rest.

        It runs inside a matched operation, so that all ranks see the same buckets as done.
        """
        for writers in self._writers.values():
            writers.clear()
        usable = []
        for index, bucket in enumerate(self.all):
            operation = bucket.operation
            bucket.held_back = stale is not None and index in stale
            has_result = bucket.reserved or (operation and operation.done and not operation.error)
            if has_result and stale is not None and not bucket.held_back:
                usable.append(bucket)
                continue
            if operation is not None:
                scheduler.withdraw(operation)
            bucket.clear()
        return usable

    def plan(
        self, comm: Communicator, parameters: list[Tensor], layout: Layout, left_out: list[int]
    ) -> None:
        slots = [
            slot
            for slot, storage in enumerate(layout)
            if storage is not None
            and not isinstance(storage, Sparse)
            and slot not in left_out
            and comm.backend_for(parameters[slot].device).overlaps
        ]
        kinds = [(parameters[s].device, fusion.gradient_dtype(parameters[s])) for s in slots]
        on_gpu = any(device.type != "cpu" for device, _ in kinds)
        planned = plan(kinds, [parameters[s].nbytes for s in slots], on_gpu)
        if len(planned) > 1 and len(last := planned[-1]) == 1 and kinds[last[0]][0].type != "cpu":
            # Nothing is left for it to overlap, and a copy of a large embedding would raise the
            # peak of the GPU's memory.
            del planned[-1]
        self.all = []
        for index, members in enumerate(planned):
            own = [slots[member] for member in members]
            storages = [layout[slot] for slot in own]
            device, dtype = kinds[members[0]]
            channel, writers = (self.name, index), self._writers[device]
            bucket = Bucket(channel, own, parameters, storages, writers, self._pending)
            bucket.can_reserve = comm.backend_for(device).can_reserve and dtype in kernels.FLOATS
            self.all.append(bucket)
        self.of = {id(p): bucket for bucket in self.all for p in bucket.parameters}
        self._unbucketed = [slot for slot, p in enumerate(parameters) if id(p) not in self.of]
        self.tallies = {key: bucket.tally for key, bucket in self.of.items()}
