"""The gradients of one optimizer, or of several that share parameters: their hooks and state."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from dpl.comm import tensors
from dpl.comm.communicator import Communicator
from dpl.comm.lane import Lane
from dpl.comm.uncompiled import uncompiled
from dpl.train import fusion, known_norm
from dpl.train.agreement import Decision, Holding, Layout, Sparse
from dpl.train.buckets import Bucket, Buckets
from dpl.train.known_norm import KnownNorm
from dpl.train.local_passes import LocalPasses, requiring_grad

_current_task = torch._C._current_graph_task_id


class Pass(Protocol):
    """What a set needs to know of the backward pass under way."""

    joining: bool
    more_to_come: bool  # further backward calls will add to the same gradients

    @property
    def lane(self) -> Lane: ...
    def share(self) -> float: ...
    def notice_task(self) -> None: ...


class GradientSet:
    def __init__(self, number: int, current: Pass, compression: torch.dtype | None) -> None:
        self.number, self.compression = number, compression
        self.parameters: list[Tensor] = []
        self.ids: set[int] = set()
        self.holders: list[Any] = []  # one for each optimizer
        self.wants_norm = False
        self.no_sync_depth = 0
        self.touched = False  # by a pass that has not ended, or that raised
        self.reduced_since_step = False
        self.served = False  # the latest pass was the other ranks' alone
        self.known_norm: KnownNorm | None = None
        self.local = LocalPasses(self.parameters)
        self.buckets = Buckets(("bucket", number))
        self._pass = current
        self._task = -1
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._sizes: list[tuple[int, int]] = []
        self._fingerprint = 0

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) in self.ids or not _can_have_gradient(parameter):
                continue
            self.ids.add(id(parameter))
            self.parameters.append(parameter)
            with requiring_grad(parameter):
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._accumulated))
        self.follow_weights()

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.local.clear()

    # During backward.

    @property
    def syncing(self) -> bool:
        # Under join() only a round can tell how many ranks share a pass, so none stays local.
        return self.no_sync_depth == 0 or self._pass.joining

    @uncompiled
    def _accumulated(self, parameter: Tensor) -> None:
        if self._task != _current_task():
            self._enter_task()
        if self._pass.more_to_come:
            return
        if self.buckets.of and (bucket := self.buckets.of.get(id(parameter))) and bucket.missing:
            bucket.receive(parameter)
            if not bucket.missing and self.no_sync_depth == 0 and not self._pass.joining:
                bucket.launch(self._pass.lane, self.share(), self.compression)

    def _about_to_accumulate(self) -> None:
        if self._task != _current_task():
            if not self.touched:
                self.local.before_pass(self.reduced_since_step and not self.syncing)
            self._enter_task()

    def _enter_task(self) -> None:
        self._task, self.touched = _current_task(), True
        self._pass.notice_task()

    def share(self) -> float:
        return 1 / self._pass.lane.size if self.local.pending else self._pass.share()

    @uncompiled
    def follow_weights(self) -> None:
        """To be called when the weights change, and on entering or leaving no_sync()."""
        if self.syncing and not self.local.pending:
            self.local.clear()
            return
        size, share = self._pass.lane.size, self._pass.share()
        self.local.factor = 1.0 if share == 1 / size else share * size
        if self.local.factor != 1 or self.reduced_since_step:
            self.local.intercept(self._about_to_accumulate)

    def end_local_pass(self) -> None:
        self.touched = self.served = False
        self.local.after_pass()
        self.buckets.expect_again()

    # Reducing.

    def holding(self) -> Holding:
        layout = tuple([fusion.storage_of(parameter.grad) for parameter in self.parameters])
        sizes = [(parameter.numel(), parameter.itemsize) for parameter in self.parameters]
        if sizes != self._sizes:
            self._sizes, self._fingerprint = sizes, zlib.crc32(repr(sizes).encode())
        spoilt = self.buckets.spoilt(self.share()) if self.buckets.of else ()
        return Holding(layout, self._fingerprint, self.local.pending, spoilt)

    def reduce(self, comm: Communicator, held: Holding, decision: Decision) -> list[Bucket]:
        """Inside an operation. Returns the buckets that the caller must still deliver."""
        usable = self.buckets.settle(self._pass.lane, decision.spoilt)
        if decision.correction:
            self.local.take_off_earlier(decision.correction)
        done = {slot for bucket in usable for slot in bucket.slots}
        self._reduce_slots(comm, held.layout, decision, done, self.compression)
        self.buckets.replan(comm, self.parameters, decision.layout, held.fingerprint)
        self.touched, self.reduced_since_step = False, True
        self.local.clear()
        self.follow_weights()
        return usable

    def hand_out(self, comm: Communicator, root: int) -> None:
        """Inside an operation: gives all ranks the root's gradients."""
        held = self.holding().layout
        decision = Decision(comm.compare(held)[root], float(comm.rank == root), None)
        self._reduce_slots(comm, held, decision, set(), None)

    def _reduce_slots(
        self,
        comm: Communicator,
        held: Layout,
        decision: Decision,
        done: set[int],
        compression: torch.dtype | None,
    ) -> None:
        # Large gradients go apart from small ones, so that their norm can be kept.
        least = known_norm.LEAST_BYTES if self.wants_norm and not self.buckets.of else float("inf")
        alike: dict[tuple[int, torch.dtype, bool], list[Tensor]] = defaultdict(list)
        owners: dict[int, Tensor] = {}
        for slot, (parameter, agreed) in enumerate(
            zip(self.parameters, decision.layout, strict=True)
        ):
            if agreed is None:
                parameter.grad = None
            elif isinstance(agreed, Sparse):
                fusion.reduce_sparse(comm, parameter, agreed, decision.share)
            elif slot not in done:
                gradient = parameter.grad
                if (
                    gradient is None
                    or held[slot] != agreed
                    or gradient.requires_grad
                    or gradient.is_conj()
                    or not tensors.is_dense(gradient)
                    or gradient.data_ptr() in owners  # autograd may give two parameters one tensor
                ):
                    gradient = fusion.conform(parameter, agreed)
                owners[gradient.data_ptr()] = parameter
                key = gradient.get_device(), gradient.dtype, gradient.nbytes >= least
                alike[key].append(gradient)
        self.known_norm = KnownNorm()
        for (_, _, large), gradients in alike.items():
            squares = fusion.reduce_dense(comm, gradients, decision.share, compression, large)
            if squares is not None:
                self.known_norm.add([owners[g.data_ptr()] for g in gradients], squares)


def _can_have_gradient(parameter: Tensor) -> bool:
    return parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())
