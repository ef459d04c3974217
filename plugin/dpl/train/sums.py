"""Sums tensors over the ranks, in such a way that a rank with no data can shadow the call."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from dpl.comm import tensors, world
from dpl.comm.builders import Allreduce
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile

# Each kind has its own channel. All ranks must make one kind's calls in the same order.
SumKind = Literal["set_weight", "average", "should_stop", "batch_norm", "loader", "gather"]


@no_compile
def sum_over_ranks(
    tensor: Tensor, kind: SumKind, group: world.Group | None, entry: str = ""
) -> Tensor:
    """Sums `tensor` in place, and returns it. The ranks compare `entry`."""
    scheduler = world.scheduler_of(group)
    scheduler.run(Allreduce(scheduler, kind, tensor, "sum", kind, entry=entry))
    return tensor


def add_zeros(
    scheduler: GroupScheduler,
    header: Header,
    store: Callable[[Tensor, Tensor], object] = tensors.write_back,
) -> Operation:
    """Builds this rank's part in a sum that only the others called. `store` gets the result."""
    device = "cpu" if header.detail("device") == "cpu" else world.device()
    zeros = torch.zeros(header.detail("shape"), dtype=header.detail("dtype"), device=device)
    op, entry = header.detail("op"), dict(header.details).get("entry", "")
    return Allreduce(scheduler, header.channel, zeros, op, header.kind, store, entry)
