"""Hooks a list of parameters, and reduces their gradients as the ranks have agreed.

dpl's optimizer and Horovod's each add their own rules for when to do so: see gradient_set.py, and
compat/horovod/adapters/gradients.py.

A parameter's *slot* is its index in the list. A gradient's *share* is the factor by which the
all-reduce multiplies it: usually this rank's fraction of the ranks' total weight.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import _native
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.train import layout_cache
from dpl.train.gradients import embedding_rows, fusion, norm_cache
from dpl.train.gradients.agreement import Decision, GradState, Layout, Sparse
from dpl.train.gradients.buckets import Bucket, Buckets
from dpl.train.gradients.norm_cache import NormCache
from dpl.train.gradients.pending_scale import PendingScale


class SetReducer(ABC):
    def __init__(self, name: Hashable, compression: torch.dtype | None) -> None:
        """`name` is the same on all ranks, and tells this reducer's buckets from any other's."""
        self.compression = compression
        self.parameters: list[Tensor] = []
        self.ids: set[int] = set()
        self.pending = PendingScale(self.parameters)
        self.buckets = Buckets(name, self.pending)
        self.wants_norm = False
        self.norm_cache: NormCache | None = None
        self._embedding_slots: tuple[int, ...] = ()  # see embedding_rows.py
        self._description: tuple[Layout, int] = (), 0  # the last layout and fingerprint
        self._described_form: int | None = None
        self._planned_for: tuple[Layout, int] | None = None
        self._rearranged = False  # since that plan
        self._by_rows: list[int] = []
        # While this list holds the buckets' tallies, the native hook counts those down. It then
        # calls `_accumulated` only to end one, and never for a parameter that is in no bucket.
        self._tallies: list[dict[int, _native.Tally]] = []
        # By the parameter's id. torch.utils.swap_tensors takes both its hooks and its dict away.
        self._hooks: dict[int, tuple[torch.utils.hooks.RemovableHandle, dict[str, Any]]] = {}

    @property
    @abstractmethod
    def scheduler(self) -> GroupScheduler: ...

    @abstractmethod
    def share(self) -> float: ...

    @abstractmethod
    def _accumulated(self, parameter: Tensor) -> None:
        """Autograd calls this for each parameter in each pass, but see `_tallies`."""

    def hook(self, parameters: Iterable[Tensor], embedding_ids: Container[int] = ()) -> set[int]:
        """Makes these the parameters. Returns the ids of those that have gained or lost a hook."""
        self.pending.apply()
        members = {id(p): p for p in parameters if _can_have_gradient(p)}
        changed = set()
        for key, (hook, attributes) in list(self._hooks.items()):
            if key not in members or vars(members[key]) is not attributes:
                hook.remove()
                del self._hooks[key]
                changed.add(key)
        counting = partial(_native.count_gradient, self._tallies, self._accumulated)
        for key, parameter in members.items():
            if key not in self._hooks:
                hook = _torch.hook_after_accumulating(parameter, counting)
                self._hooks[key] = hook, vars(parameter)
                changed.add(key)
        self._rearranged |= list(map(id, self.parameters)) != list(members)
        self.parameters[:], self.ids = members.values(), set(members)
        self._embedding_slots = tuple(s for s, key in enumerate(members) if key in embedding_ids)
        self._described_form = None
        if not members:
            self.norm_cache = None
        return changed

    def grad_state(self, local: bool = False, has_earlier: bool = False) -> GradState:
        """Describes this rank's gradients for the others. A second call finds buckets stale."""
        # This comes before the layout, since looking at a watched gradient counts as an edit.
        if self._rearranged:
            self.buckets.end_watches()
            stale = tuple(range(len(self.buckets.all)))
        else:
            stale = self.buckets.stale(self.share()) if self.buckets.all else ()
        slots = self.buckets.unchecked_slots(stale)
        unchecked = self.parameters if slots is None else layout_cache.pick(self.parameters, slots)
        form = _native.form_of(layout_cache.gradients_of(unchecked))
        if form is None or form != self._described_form:
            layout = _layout(layout_cache.gradients_of(self.parameters))
            self._description = layout, _fingerprint(self.parameters, self._embedding_slots)
            # Each gradient has its parameter's shape, so a full set of them stands for both.
            self._described_form = None if None in layout else form
        reserved = tuple([i for i, bucket in enumerate(self.buckets.all) if bucket.reserved])
        return GradState(*self._description, local, stale, reserved, has_earlier)

    # These run inside a matched operation.

    def reduce(self, comm: Communicator, held: GradState, decision: Decision) -> list[Bucket]:
        """Reduces what no bucket has. Returns the buckets that the caller must still deliver."""
        usable = self.buckets.settle(self.scheduler, decision.stale)
        left = self.buckets.slots_outside(usable) if usable else range(len(self.parameters))
        self.pending.apply(left)
        if self._planned_for != (decision.layout, held.fingerprint) or self._rearranged:
            self._plan(comm, decision.layout)
            self._planned_for, self._rearranged = (decision.layout, held.fingerprint), False
        # With no buckets and equal layouts, the gradients are aligned alike on all ranks.
        if self.buckets.all or decision.layouts_differ:
            fusion.align(layout_cache.pick(self.parameters, left), self.parameters)
        gradients, replaced = self._dense_as_agreed(comm, held.layout, decision, left)
        for bucket in self.buckets.all:
            if bucket not in usable and (late := _take(gradients, bucket.slots)):
                bucket.reduce_late(comm, late, decision.share, self.compression)
        if self._by_rows and (looked_up := _take(gradients, self._by_rows)):
            embedding_rows.reduce(comm, looked_up, decision.share, self.compression)
        self._reduce_fused(comm, gradients, decision.share, self.compression)
        if replaced:
            fusion.put_back(replaced)
        return usable

    def _plan(self, comm: Communicator, layout: Layout) -> None:
        """Plans how gradients of this layout will travel, from now until the layout changes."""
        self._by_rows = [
            slot
            for slot in self._embedding_slots
            if embedding_rows.goes_by_rows(comm, self.parameters[slot], layout[slot])
        ]
        self.buckets.plan(comm, self.parameters, layout, self._by_rows)
        self._described_form = None

    def forget_plan(self) -> None:
        """Drops the buckets, which were planned for a group's earlier backends."""
        self.buckets.end_watches()
        self._planned_for, self.buckets = None, Buckets(self.buckets.name, self.pending)

    def discard_buckets(self) -> None:
        self.buckets.settle(self.scheduler, None)

    def _reduce_fused(
        self,
        comm: Communicator,
        gradients: list[Any],
        share: float,
        compression: torch.dtype | None = None,
    ) -> None:
        # Large gradients go apart from small ones, so that their norm can be kept.
        least = norm_cache.LEAST_BYTES if self.wants_norm else math.inf
        self.norm_cache = None
        for large, slots in _fused_calls(gradients, least, norm_cache.LEAST_BYTES_IN_ALL):
            alike = layout_cache.pick(gradients, slots)
            squares = fusion.reduce_dense(comm, alike, share, compression, large)
            if squares is not None:
                self.norm_cache = self.norm_cache or NormCache()
                self.norm_cache.add(layout_cache.pick(self.parameters, slots), squares)

    def _dense_as_agreed(
        self, comm: Communicator, held: Layout, decision: Decision, slots: Sequence[int]
    ) -> tuple[list[Any], fusion.Replaced]:
        """Reduces the sparse gradients in `slots`. Returns the dense ones, each at its slot."""
        if len(slots) == len(self.parameters):
            gradients = layout_cache.gradients_of(self.parameters)
        else:
            gradients = [None] * len(self.parameters)
            for slot in slots:
                gradients[slot] = self.parameters[slot].grad
        if held == decision.layout and layout_cache.can_overwrite(gradients):
            return gradients, []
        left: list[Tensor | None] = [None] * len(self.parameters)
        for slot in slots:
            parameter, agreed = self.parameters[slot], decision.layout[slot]
            if agreed is None:
                parameter.grad = None
            elif isinstance(agreed, Sparse):
                fusion.reduce_sparse(comm, parameter, agreed, decision.share)
            else:
                fits = held[slot] == agreed
                left[slot] = parameter.grad if fits else fusion.conform(parameter, agreed)
        if layout_cache.can_overwrite(left):
            return left, []
        replaced = []
        for slot, gradient in enumerate(left):
            if gradient is not None:
                replaced.append((self.parameters[slot], gradient))
                left[slot] = fusion.conform(self.parameters[slot], decision.layout[slot])
        return left, replaced


@layout_cache.by_layout
def _layout(gradients: list[Tensor | None]) -> Layout:
    return tuple(map(fusion.storage_of, gradients))


@layout_cache.by_layout
def _fingerprint(parameters: list[Tensor], embedding_slots: tuple[int, ...]) -> int:
    outline = [(p.numel(), p.dtype, p.is_cpu) for p in parameters]
    embedding_shapes = [(slot, parameters[slot].shape) for slot in embedding_slots]
    return zlib.crc32(repr((outline, embedding_shapes)).encode())


def _take(gradients: list[Tensor | None], slots: list[int]) -> list[Tensor]:
    """Removes the gradients in `slots` from the list, and returns those that exist."""
    taken = [gradient for slot in slots if (gradient := gradients[slot]) is not None]
    for slot in slots:
        gradients[slot] = None
    return taken


@layout_cache.by_layout
def _fused_calls(
    gradients: list[Tensor | None], least: float, least_in_all: int
) -> list[tuple[bool, list[int]]]:
    """Groups the slots that one all-reduce can take, and says if their gradients are large."""
    if sum(gradient.nbytes for gradient in gradients if gradient is not None) < least_in_all:
        least = math.inf
    alike = defaultdict(list)
    for slot, gradient in enumerate(gradients):
        if gradient is not None:
            alike[gradient.device, gradient.dtype, gradient.nbytes >= least].append(slot)
    return [(large, slots) for (_, _, large), slots in alike.items()]


def _can_have_gradient(parameter: Tensor) -> bool:
    return parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())
