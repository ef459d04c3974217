"""Reduces one optimizer's gradients by Horovod's rules, with the machinery of dpl's own.

In the usual step one operation agrees on who holds which gradient and reduces them all where they
lie; on backends that overlap, buckets have gone ahead during backward. Anything unusual (a joined
rank, parameters in another order, a compressor of the script's own, an op such as Max) takes the
general way: that operation only agrees, and ordinary all-reduces follow.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import tensors
from dpl.comm.backends.communicator import Communicator
from dpl.comm.builders import by_rank
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.compat.horovod.adapters import exchanges, reductions, session
from dpl.compat.horovod.adapters.handles import Call, Channel
from dpl.compat.horovod.adapters.reductions import ReduceOptions
from dpl.errors import disagreement
from dpl.train.gradients import agreement, fusion
from dpl.train.gradients.agreement import GradState, Sparse, Storage
from dpl.train.gradients.buckets import Bucket
from dpl.train.gradients.set_reducer import SetReducer
from dpl.train.group import training_group

KIND = "hvd.DistributedOptimizer.synchronize"

Listing = dict[str, tuple[str, Storage]]  # by name: what a parameter is, and its gradient
# Reduces tensors by way of the script's compressor, and returns the results.
ReduceAll = Callable[[list[Tensor]], Sequence[Tensor]]


class SyncMetadata(NamedTuple):
    order: int  # a checksum of the parameters' names and shapes
    grad_state: GradState
    stale: bool  # buckets sent early must not be used


class Gradients(SetReducer):
    """Counts each parameter's passes, and reduces in synchronize() instead of in backward."""

    def __init__(
        self,
        names: Mapping[Tensor, str],
        process_set: Any,
        op: int,
        predivide: float,
        compression: torch.dtype | None,
        passes_per_step: int,
        reduce_all: ReduceAll | None,
    ) -> None:
        """Hooks the parameters. With `reduce_all`, every step takes the general way."""
        self._process_set = process_set
        self._passes_per_step = passes_per_step
        # By the parameter's id: passes since its last reduction. At 0 it still holds that result.
        self._passes: dict[int, int] = {}
        self._op, self._predivide, self._reduce_all = op, predivide, reduce_all
        self._names: list[str] = []
        self._order = 0
        self._epoch: object = None

        key = tuple(process_set.ranks), _checksum(sorted(names.values()))
        models = training_group(None).models
        models.reducer_names[key] += 1  # several optimizers may have the same ranks and names
        settings = (
            ("op", reductions.op_name(op)),
            ("gradient_predivide_factor", predivide),
            ("compression", compression if reduce_all is None else "custom"),
        )
        self._header = Header((KIND, key[1], models.reducer_names[key]), KIND, settings)
        super().__init__(self._header.channel, compression)
        self._scheduler: GroupScheduler | None = None
        self._reducers = models.other_reducers
        self._reducers.add(self)
        self.adopt(names)

    @property
    def scheduler(self) -> GroupScheduler:
        return session.scheduler_of(self._process_set)

    def share(self) -> float:
        if self._op != reductions.Average:
            return 1.0
        return 1 / (self.scheduler.size if self._predivide == 1 else self._predivide)

    def unhook(self) -> None:
        self.hook(())

    def adopt(self, names: Mapping[Tensor, str]) -> None:
        self.hook([*self.parameters, *names])
        self._names += [names[parameter] for parameter in self.parameters[len(self._names) :]]
        self._order = _checksum([(n, text) for n, (text, _) in self._listing().items()])

    def _listing(self) -> Listing:
        return {
            name: (f"{tuple(p.shape)}, {p.dtype}, {p.device.type}", fusion.storage_of(p.grad))
            for name, p in zip(self._names, self.parameters, strict=True)
        }

    # During backward.

    @no_compile
    def _accumulated(self, parameter: Tensor) -> None:
        key = id(parameter)
        count = self._passes[key] = self._passes.get(key, 0) + 1
        if count > self._passes_per_step:
            raise AssertionError(
                f"a gradient was computed {count} times before step(), but "
                f"backward_passes_per_step is {self._passes_per_step}; raise it to accumulate more"
            )
        bucket = self.buckets.of.get(key) if count == self._passes_per_step else None
        is_full = bucket is not None and bucket.receive(parameter)
        if bucket and is_full and self._scheduler is not None and not self._scheduler.broken:
            bucket.share = self.share()
            bucket.submit(self._scheduler, parameter, self.compression)

    @property
    def due(self) -> bool:
        """Says whether a gradient has had all its passes, and has not been reduced."""
        given_up = self._scheduler is not None and self._scheduler.broken
        return self._passes_per_step in self._passes.values() and not given_up

    @property
    def has_new_passes(self) -> bool:
        return any(self._passes.values())

    def set_passes_per_step(self, passes: int) -> None:
        self._passes_per_step = passes
        self.forget_passes()

    def forget_passes(self) -> None:
        """Drops the passes so far. Buckets in flight work on copies, so they can be ignored."""
        if any(self._passes.values()):
            self._epoch = None
        self._passes = {}

    # Reducing.

    def synchronize(self) -> None:
        current, scheduler = session.for_collective(), self.scheduler
        if scheduler is not self._scheduler:  # the first step since init()
            self._scheduler = scheduler
            self.forget_plan()
        if self._op == reductions.Sum:
            self._undo_earlier_sum(scheduler.size)
        metadata = SyncMetadata(self._order, self.grad_state(), self._epoch is not current.epoch)
        operation = Operation(self._header, partial(self._run, metadata), metadata)
        operation.advice = "Every rank must call step() or synchronize(), or else hvd.join()."
        agreed = current.handles.run(Call(scheduler, operation, self._deliver))
        if agreed is not None:
            self._reduce_generally(current, scheduler, agreed)
        elif self._predivide != 1:
            with torch.no_grad():
                for gradient in (p.grad for p in self.parameters if p.grad is not None):
                    gradient *= self._predivide / scheduler.size
        self._epoch = current.epoch
        self.mark_reduced()

    def mark_reduced(self) -> None:
        """Marks the gradients as reduced, also in other optimizers that have these parameters."""
        self._passes = dict.fromkeys(self.ids, 0)
        for other in self._reducers:
            if other is not self:
                other._passes.update(dict.fromkeys(other.ids & self.ids, 0))

    def _undo_earlier_sum(self, size: int) -> None:
        """Divides gradients that already are the sum, so that they do not count once per rank."""
        with torch.no_grad():
            for parameter in self.parameters:
                if self._passes.get(id(parameter)) == 0 and parameter.grad is not None:
                    parameter.grad /= size

    def _run(
        self, own: SyncMetadata, comm: Communicator, all_metadata: AllMetadata
    ) -> list[Bucket] | Listing:
        scheduler = self.scheduler
        usual = (
            exchanges.JOINED not in all_metadata
            and len({metadata.order for metadata in all_metadata}) == 1
        )
        if not usual or self._reduce_all is not None:
            self.discard_buckets()
            return _agree(comm.compare(self._listing()), scheduler.ranks)
        share = self.share()
        if len(all_metadata) == 1:
            decision = agreement.Decision(
                own.grad_state.layout, share, frozenset(own.grad_state.stale)
            )
        else:
            grad_states = [metadata.grad_state for metadata in by_rank(all_metadata)]
            decision = agreement.decide(
                grad_states, [share] * comm.size, scheduler.ranks, comm.rank
            )
        if any(metadata.stale for metadata in all_metadata):
            decision = decision._replace(stale=None)
        return self.reduce(comm, own.grad_state, decision)

    def _deliver(self, result: list[Bucket] | Listing) -> Listing | None:
        if isinstance(result, dict):
            return result
        for bucket in result:
            bucket.deliver(self.scheduler)
        return None

    def _reduce_generally(
        self, current: session.Session, scheduler: GroupScheduler, agreed: Listing
    ) -> None:
        named = dict(zip(self._names, self.parameters, strict=True))
        dense = []
        replaced = [
            (parameter, parameter.grad)
            for name, parameter in named.items()
            if parameter.grad is not None and fusion.storage_of(parameter.grad) == agreed[name][1]
        ]
        for name, (_, storage) in agreed.items():
            if isinstance(storage, Sparse):
                self._reduce_sparse(current, scheduler, named[name], storage)
            elif storage is not None:
                dense.append(fusion.conform(named[name], storage).detach())
        for alike in tensors.by_device_and_dtype(dense).values():
            if self._reduce_all is not None:
                _torch.foreach_copy_(alike, list(self._reduce_all(alike)))
                continue
            options = ReduceOptions(
                reductions.op_name(self._op), 1 / self._predivide, self._predivide
            )
            operation = reductions.allreduce(
                Channel("allreduce", "gradients"), alike, options, scheduler.size
            )
            current.handles.run(Call(scheduler, operation))
        fusion.put_back(replaced)

    def _reduce_sparse(
        self,
        current: session.Session,
        scheduler: GroupScheduler,
        parameter: Tensor,
        storage: Sparse,
    ) -> None:
        own = parameter.grad
        if own is None:
            own = exchanges.no_entries(
                parameter.shape, storage.dims, fusion.gradient_dtype(parameter), parameter.device
            )
        call = exchanges.sparse_allreduce(
            scheduler, None, own.detach(), reductions.op_name(self._op)
        )
        parameter.grad = current.handles.run(call).coalesce()


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _agree(listings: Sequence[Listing | None], ranks: Sequence[int]) -> Listing:
    """Decides how each gradient is stored, and in which order. A joined rank has no listing."""
    given = {rank: each for rank, each in zip(ranks, listings, strict=True) if each is not None}
    agreed: Listing = {}
    for name in sorted(set().union(*given.values())):
        texts = {rank: each.get(name, ("absent",))[0] for rank, each in given.items()}
        if len(set(texts.values())) > 1:
            raise disagreement(f"the ranks' optimizers differ in the parameter {name}", texts)
        storages = tuple(each[name][1] for each in given.values())
        agreed[name] = next(iter(texts.values())), agreement.common_storage(storages)
    return agreed


def hold_nothing(header: Header) -> Operation:
    """Builds a joined rank's part. It then adds zeros to the all-reduces of the general way."""
    return Operation(header, lambda comm, all_metadata: comm.compare(None), exchanges.JOINED)
