"""Hooks a set of parameters, and reduces their gradients as the ranks have agreed.

A parameter's *slot* is its index in the set. Its gradient's *share* is this rank's fraction of the
ranks' total weight, by which the all-reduce multiplies it.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.comm.world import Group
from dpl.train import layout_cache, weights
from dpl.train.gradients import embedding_rows, fusion, norm_cache
from dpl.train.gradients.accumulation import Accumulation, requiring_grad
from dpl.train.gradients.agreement import Decision, GradState, Layout, Sparse
from dpl.train.gradients.buckets import Bucket, Buckets
from dpl.train.gradients.norm_cache import NormCache
from dpl.train.gradients.state import Backward, GroupState, Join, SetState

_HELD = Backward.HELD  # for the hook: in Python 3.11, reading an enum's member is slow


class SetOwner(Protocol):
    """What a set needs of the reducer that it belongs to."""

    state: GroupState
    group: Group | None

    @property
    def scheduler(self) -> GroupScheduler: ...
    def share(self) -> float: ...
    def watch_task(self) -> None: ...
    def trains_on_shares(self) -> bool: ...


class GradientSet:
    """The gradients of one optimizer, of several that share parameters, or of none."""

    def __init__(self, number: int, owner: SetOwner, compression: torch.dtype | None) -> None:
        self.number, self.compression = number, compression
        self.parameters: list[Tensor] = []
        self.ids: set[int] = set()
        self.state = SetState(owner.state)
        self.norm_cache: NormCache | None = None
        self.accumulation = Accumulation(self.parameters)
        self.buckets = Buckets(("bucket", number))
        self._owner, self._group_state = owner, owner.state
        self._embedding_slots: tuple[int, ...] = ()  # see embedding_rows.py
        self.wants_norm = False
        # No wrapped optimizer of these parameters is left. One rank may then make a pass alone, so
        # only those on a loader's shares are reduced.
        self.dormant = False
        self._task = -1  # autograd's number for the backward call that last ran a hook
        self._ignores_task = False
        self._rearranged = False  # since the buckets were planned
        # By the parameter's id. torch.utils.swap_tensors takes both its hooks and its dict away.
        self._hooks: dict[int, tuple[torch.utils.hooks.RemovableHandle, dict[str, Any]]] = {}

    def add(self, parameters: Iterable[Tensor]) -> None:
        """Adds to a set that no registry fills."""
        self._arrange([*self.parameters, *(p for p in parameters if id(p) not in self.ids)], ())
        self.follow_weights()

    def hold(
        self,
        parameters: Iterable[Tensor],
        embedding_ids: Container[int],
        earlier: Mapping[int, SetState],
    ) -> None:
        """Makes these the set's parameters. `earlier` has the states of their former sets."""
        hooked, had = dict(self._hooks), self.ids
        self._arrange(parameters, embedding_ids)
        self.follow_weights()
        unreduced = []
        for parameter in self.parameters:
            key = id(parameter)
            if key not in had and key in earlier:
                self.state.inherit(earlier[key])
            elif hooked.get(key) is not self._hooks[key] and parameter.grad is not None:
                unreduced.append(parameter)
        if unreduced:
            self.accumulation.scale_late(unreduced)
            self.state.add_unreduced_gradients()

    def _arrange(self, parameters: Iterable[Tensor], embedding_ids: Container[int]) -> None:
        members = {id(p): p for p in parameters if _can_have_gradient(p)}
        for key, (hook, attributes) in list(self._hooks.items()):
            if key not in members or vars(members[key]) is not attributes:
                hook.remove()
                del self._hooks[key]
                self.accumulation.forget(key)
        for key, parameter in members.items():
            if key not in self._hooks:
                with requiring_grad(parameter):
                    hook = _torch.hook_after_accumulating(parameter, self._accumulated)
                self._hooks[key] = hook, vars(parameter)
        self._rearranged |= list(map(id, self.parameters)) != list(members)[: len(self.parameters)]
        self.parameters[:], self.ids = members.values(), set(members)
        self._embedding_slots = tuple(s for s, key in enumerate(members) if key in embedding_ids)
        if not members:
            self.accumulation.clear()
            self.norm_cache = None

    def unhook(self) -> None:
        self._arrange((), ())

    def set_dormant(self, dormant: bool) -> None:
        if dormant and not self.dormant:
            self.buckets.free_memory()
        self.dormant = dormant

    @property
    def reduces(self) -> bool:
        return not self.dormant or self._owner.trains_on_shares()

    # During backward.

    @no_compile
    def _accumulated(self, parameter: Tensor) -> None:
        """Starts a bucket once it is full. Autograd calls this for each parameter, in each pass."""
        if self._task != _torch.current_task():
            self._enter_task()
        if not parameter.is_cpu:
            fusion.align(parameter)
        if self._group_state.backward is _HELD or self._ignores_task:
            return
        if self.buckets.of and (bucket := self.buckets.of.get(id(parameter))) and bucket.missing:
            bucket.receive(parameter)
            if bucket.missing or self.state.no_sync_depth:
                return
            if self._group_state.join is Join.OFF:
                bucket.launch(self._owner.scheduler, parameter, self.share(), self.compression)

    def _about_to_accumulate(self) -> None:
        if self._task == _torch.current_task():
            return
        if not (state := self.state).in_pass:
            if state.is_local:
                self.accumulation.drop_earlier_if_changed()
            elif state.reduced_since_step and not state.syncing:
                self.accumulation.keep_earlier()
        self._enter_task()

    def _enter_task(self) -> None:
        self._task = _torch.current_task()
        self._ignores_task = not self.reduces
        if not self._ignores_task:
            self.state.begin_pass()
            self._owner.watch_task()

    def share(self) -> float:
        return 1 / self._owner.scheduler.size if self.state.is_local else self._owner.share()

    # Passes under no_sync().

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.state.enter_no_sync()
        try:
            self.follow_weights()
            yield
        finally:
            self.state.leave_no_sync()
            self.follow_weights()

    @no_compile
    def follow_weights(self) -> None:
        """Sets the factor for local passes. Called whenever it may have changed."""
        if (self.state.syncing and not self.state.is_local) or self.dormant:
            self.accumulation.clear()
            return
        size, share = self._owner.scheduler.size, self._owner.share()
        factor = 1.0 if share == 1 / size else share * size
        self.accumulation.set_factor(factor)
        provisional = weights.is_provisional(self._owner.group)
        if factor != 1 or self.state.reduced_since_step or provisional:
            self.accumulation.intercept(self._about_to_accumulate)

    def end_local_pass(self) -> None:
        self.state.end_local_pass()
        self.accumulation.after_pass()
        self.buckets.expect_again()

    # Reducing. All but `grad_state` run inside a matched operation.

    def grad_state(self) -> GradState:
        """Describes this rank's gradients for the other ranks."""
        # First, since looking at a watched gradient counts as an edit.
        stale = self.buckets.stale(self.share()) if self.buckets.of else ()
        if self._rearranged:
            stale = tuple(range(len(self.buckets.slots())))
        layout = _layout(layout_cache.gradients_of(self.parameters))
        fingerprint = _fingerprint(self.parameters, self._embedding_slots)
        return GradState(layout, fingerprint, self.state.is_local, stale)

    def reduce(
        self, comm: Communicator, held: GradState, decision: Decision, shadowed: bool = False
    ) -> list[Bucket]:
        """Reduces what no bucket has. Returns the buckets that the caller must still deliver."""
        usable = self.buckets.settle(self._owner.scheduler, decision.stale)
        if decision.correction:
            self.accumulation.take_off_earlier(decision.correction)
        done = {slot for bucket in usable for slot in bucket.slots}
        by_rows = [
            slot
            for slot in self._embedding_slots
            if embedding_rows.goes_by_rows(comm, self.parameters[slot], decision.layout[slot])
        ]
        if self._rearranged:
            self.buckets.forget_plan()
            self._rearranged = False
        self.buckets.replan(comm, self.parameters, decision.layout, held.fingerprint, by_rows)
        gradients, replaced = self._dense_as_agreed(comm, held.layout, decision, done)
        # Late buckets go as they would have early, since the order in which MPI and NCCL add can
        # depend on the split. So the first step after resuming has the bits that it would have had.
        for slots in self.buckets.slots():
            if late := _take(gradients, slots):
                fusion.reduce_dense(comm, late, decision.share, self.compression)
        if looked_up := _take(gradients, by_rows):
            embedding_rows.reduce(comm, looked_up, decision.share, self.compression)
        self._reduce_fused(comm, gradients, decision.share, self.compression)
        fusion.put_back(replaced)
        self.state.end_reduced_pass(shadowed)
        self.accumulation.clear()
        self.follow_weights()
        return usable

    def discard_buckets(self) -> None:
        self.buckets.settle(self._owner.scheduler, None)

    def broadcast_from(self, comm: Communicator, root: int) -> None:
        """Gives all ranks the root's gradients."""
        held = self.grad_state().layout
        decision = Decision(comm.compare(held)[root], float(comm.rank == root), None)
        gradients, replaced = self._dense_as_agreed(comm, held, decision, set())
        self._reduce_fused(comm, gradients, decision.share)
        fusion.put_back(replaced)
        self.state.copied_from_peer()

    def end_step(self) -> None:
        if self.norm_cache is not None:
            self.norm_cache.release()
        self.norm_cache = None
        self.state.end_step()

    def _reduce_fused(
        self,
        comm: Communicator,
        gradients: list[Any],
        share: float,
        compression: torch.dtype | None = None,
    ) -> None:
        # Large gradients go apart from small ones, so that their norm can be kept.
        least = norm_cache.LEAST_BYTES if self.wants_norm else math.inf
        self.norm_cache = NormCache()
        for large, slots in _fused_calls(gradients, least, norm_cache.LEAST_BYTES_IN_ALL):
            alike = layout_cache.pick(gradients, slots)
            squares = fusion.reduce_dense(comm, alike, share, compression, large)
            if squares is not None:
                self.norm_cache.add(layout_cache.pick(self.parameters, slots), squares)

    def _dense_as_agreed(
        self, comm: Communicator, held: Layout, decision: Decision, done: set[int]
    ) -> tuple[list[Any], fusion.Replaced]:
        """Returns the dense gradients still to be reduced, by slot. Reduces the sparse ones."""
        gradients = layout_cache.gradients_of(self.parameters)
        for slot in done:
            gradients[slot] = None
        if held == decision.layout and layout_cache.can_overwrite(gradients):
            return gradients, []
        left: list[Tensor | None] = [None] * len(self.parameters)
        for slot, agreed in enumerate(decision.layout):
            parameter = self.parameters[slot]
            if agreed is None:
                parameter.grad = None
            elif isinstance(agreed, Sparse):
                fusion.reduce_sparse(comm, parameter, agreed, decision.share)
            elif slot not in done:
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
