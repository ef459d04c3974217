"""Stands between FSDP and its process group, for one module's all-gather and reduce-scatter.

On dpl's own backend they go straight to the engine, under the module's name and with the rank's
weight applied in the same pass. On any other, the weight is a pass of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.backends.base import Reduction, ranges_of
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile

_ADVICE = (
    "Under fully_shard, every rank must run the same modules in the same order, forward and "
    "backward, and use the same parameters in each. Look for a branch on the data or on the rank."
)


class _ModuleCollective:
    """Has the interface of FSDP's custom `AllGather` and `ReduceScatter`, and wraps one."""

    def __init__(self, inner: Any, module: str) -> None:
        self.inner, self._module = inner, module
        self._is_torchs = _torch.is_default_fsdp_collective(inner)
        self._group: Any = None  # of the last call
        self._ranks: tuple[int, ...] = ()  # that group's, if it is dpl's own

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        return self.inner.allocate(size, dtype=dtype, device=device)

    def _scheduler_behind(self, group: Any) -> GroupScheduler | None:
        """Returns None where the wrapped collective has to do the work."""
        if group is not self._group and self._is_torchs:
            ranks = dist.get_process_group_ranks(group)
            is_ours = dist.get_backend(group) == "dpl" and ranks == sorted(ranks)
            self._group, self._ranks = group, tuple(ranks) if is_ours else ()
        return world.engine().among(self._ranks) if self._ranks else None

    def _run(
        self, scheduler: GroupScheduler, kind: str, whole: Tensor, move: Callable[..., None]
    ) -> None:
        details = ("module", self._module), ("elements", whole.numel()), ("dtype", whole.dtype)
        owned = ranges_of([whole.nbytes // scheduler.size] * scheduler.size)
        operation = Operation(Header("fsdp", kind, details), lambda comm, _: move(comm, owned))
        operation.advice = _ADVICE
        scheduler.run(operation)


class ModuleAllGather(_ModuleCollective):
    @no_compile
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        if (scheduler := self._scheduler_behind(group)) is None:
            return self.inner(output_tensor, input_tensor, group, async_op)
        own = output_tensor.view(scheduler.size, -1)[scheduler.rank]
        if own.data_ptr() != input_tensor.data_ptr():  # FSDP puts it there
            own.copy_(input_tensor)
        gather = partial(_gather, output_tensor)
        return self._run(scheduler, "FSDP's all_gather", output_tensor, gather)


def _gather(whole: Tensor, comm: Communicator, owned: Sequence[tuple[int, int]]) -> None:
    comm.allgather([whole], owned)


class ModuleReduceScatter(_ModuleCollective):
    def __init__(self, inner: Any, module: str, weight: Callable[[], float]) -> None:
        """`weight` gives this rank's, over the ranks' mean. FSDP divides by their number."""
        super().__init__(inner, module)
        self._weight = weight

    @no_compile
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        weight = self._weight()
        is_mean, is_sum = op == dist.ReduceOp.AVG, op == dist.ReduceOp.SUM
        scheduler = self._scheduler_behind(group) if is_mean or is_sum else None
        if scheduler is None:
            if weight == 0:
                input_tensor.zero_()  # it may hold NaN
            elif weight != 1:
                input_tensor.mul_(weight)
            return self.inner(output_tensor, input_tensor, group, op, async_op)
        how = Reduction(weight=weight, divisor=scheduler.size if is_mean else 1, narrow=True)

        def scatter(comm: Communicator, owned: Sequence[tuple[int, int]]) -> None:
            comm.reduce_scatter(input_tensor, owned, output_tensor, how)

        return self._run(scheduler, "FSDP's reduce_scatter", input_tensor, scatter)
