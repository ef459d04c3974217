"""Adapts the shared all-reduce to Horovod's ops, scale factors and averages of integers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm import builders, tensors, world
from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.compat.horovod.adapters import adasum
from dpl.compat.horovod.adapters.handles import Channel

Average, Sum, Adasum, Min, Max, Product = range(6)
OP_NAMES = ("Average", "Sum", "Adasum", "Min", "Max", "Product")
_ENGINE_OPS = {"Min": "min", "Max": "max", "Product": "prod"}

ALLREDUCE = "hvd.allreduce"


def op_name(op: int) -> str:
    if op not in range(len(OP_NAMES)):
        raise ValueError(f"op must be one of hvd.{', hvd.'.join(OP_NAMES)}, not {op!r}")
    return OP_NAMES[op]


class ReduceOptions(NamedTuple):
    """The op and the scale factors of a reduction. All ranks must give the same."""

    op: str
    prescale_factor: float = 1.0
    postscale_factor: float = 1.0

    @property
    def details(self) -> tuple[tuple[str, Any], ...]:
        return tuple(zip(self._fields, self, strict=True))

    def reduction(self, dtype: torch.dtype, size: int) -> Reduction:
        """Returns the backend's part of the work, or raises ValueError if the dtype is unfit."""
        if self.op == "Adasum" and not dtype.is_floating_point:
            raise ValueError(f"Adasum needs floating values, not {dtype}")
        if self.op == "Average" and dtype == torch.bool:
            raise ValueError("bools have no Average; use op=hvd.Min or hvd.Max, or convert them")
        try:
            how = tensors.reduction(_ENGINE_OPS.get(self.op, "sum"), dtype, size)
        except TypeError as error:
            raise ValueError(str(error)) from None
        return how._replace(divisor=size) if self._engine_divides(dtype) else how

    def _engine_divides(self, dtype: torch.dtype) -> bool:
        return self.op == "Average" and self.postscale_factor == 1 and tensors.is_inexact(dtype)

    def before(self, values: Tensor) -> None:
        scale(values, self.prescale_factor, 1)

    def after(self, values: Tensor, size: int) -> None:
        divides = self.op == "Average" and not self._engine_divides(values.dtype)
        scale(values, self.postscale_factor, size if divides else 1)


def scale(values: Tensor, factor: float, divisor: int) -> None:
    """Multiplies the values by `factor / divisor`, in place. Integers truncate toward zero."""
    if factor == 1 and divisor == 1:
        return
    with torch.inference_mode():  # the only mode that may write to tensors of every kind
        if tensors.is_inexact(values.dtype):
            values.mul_(factor / divisor)
        elif factor == 1:  # float64 cannot hold every int64
            values.div_(divisor, rounding_mode="trunc")
        else:
            values.copy_(values.double() * factor / divisor)


def check(tensor: Tensor, written: bool = False) -> None:
    try:
        tensors.check(tensor, written)
    except TypeError as error:
        raise ValueError(str(error)) from None


def check_group(group: Sequence[Tensor], written: bool = False) -> None:
    if not group:
        raise ValueError("a grouped collective needs at least one tensor")
    for tensor in group:
        check(tensor, written)
    if len(devices := {tensor.device for tensor in group}) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"the tensors of a group must lie on one device, not on {names}")


def copy_of(tensor: Tensor) -> Tensor:
    check(tensor)
    values = tensors.plain(tensor)
    return values.detach().clone() if values is tensor else values


def allreduce(
    channel: Channel, group: Sequence[Tensor], options: ReduceOptions, size: int, averaged: int = 1
) -> Operation:
    """Builds the all-reduce of checked tensors, in place. For `averaged`, see `adasum.merge`."""
    distinct = list({id(tensor): tensor for tensor in group}.values())
    values = [tensors.plain(tensor) for tensor in distinct]
    batches = [
        (alike, options.reduction(dtype, size))
        for (_, dtype), alike in tensors.by_device_and_dtype(values).items()
    ]

    def run(comm: Communicator, all_metadata: AllMetadata) -> tuple[Tensor, ...]:
        for batch, how in batches:
            for each in batch:
                options.before(each)
            if options.op == "Adasum":
                adasum.merge(comm, batch, averaged)
            else:
                comm.allreduce(batch, how)
        for tensor, each in zip(distinct, values, strict=True):
            options.after(each, size)
            tensors.write_back(tensor, each)
        return tuple(group)

    details = (
        ("shape", tuple([tuple(tensor.shape) for tensor in distinct])),
        ("dtype", tuple([tensor.dtype for tensor in distinct])),
        ("device", group[0].device.type),
        *options.details,
        *([("ranks averaged", averaged)] if averaged > 1 else []),
    )
    return builders.Collective(channel.header(*details), group[0], run)


def device_in(header: Header) -> torch.device:
    return torch.device("cpu") if header.detail("device") == "cpu" else world.device()


def add_zeros(header: Header, size: int) -> Operation:
    """Builds a joined rank's part in the other ranks' all-reduce."""
    details = dict(header.details)
    zeros = [
        torch.zeros(shape, dtype=dtype, device=device_in(header))
        for shape, dtype in zip(details["shape"], details["dtype"], strict=True)
    ]
    options = ReduceOptions(*(details[field] for field in ReduceOptions._fields))
    assert isinstance(header.channel, Channel)
    return allreduce(header.channel, zeros, options, size, details.get("ranks averaged", 1))
