"""Adds up a loss's counts over the ranks, for a pass that has no opening round to do so.

Under no_sync() the ranks need not make the same passes. So a rank that waits in any other call
takes part too, and tells the others whether it has samples that are missing from the sum.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dpl.comm import world
from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.train.gradients.pending_scale import is_same
from dpl.train.group import TrainingGroup

Count = Tensor | float  # a tensor stays on its GPU
KIND = "counts of a loss"
_HEADER = Header(KIND, KIND)
_REPEATED = Header("counts of a repeated pass", KIND)


class Counted(NamedTuple):
    """What a rank says of its counts. They are added up if all that have some agree on this."""

    terms: tuple[str, ...] = ()  # one for each count; the last count is the rank's rows
    batch: str = ""
    is_missing: bool = False  # the rank has samples, but has not come to this pass
    wish: Hashable = None  # anything else that the others must learn


class CountTotals(NamedTuple):
    counts: Tensor | None  # None if the ranks did not agree, or had no terms
    wishes: frozenset[Hashable]


def add_up(
    owner: TrainingGroup, own: Counted, counts: Sequence[Count], is_repeated: bool = False
) -> CountTotals:
    """Collective. Without terms, `counts` holds just the rows.

    With `is_repeated` it meets only ranks that say the same, and gives way to any other call.
    """
    summed = on_device(counts) if own.terms else None
    operation = _operation(_REPEATED if is_repeated else _HEADER, own, summed, counts[-1])
    operation.optional = is_repeated
    return owner.scheduler.run(operation) or CountTotals(None, frozenset())


def shadow(header: Header, is_missing: bool) -> Operation:
    return _operation(header, Counted(is_missing=is_missing), None, 0)


def _operation(header: Header, own: Counted, counts: Tensor | None, rows: Count) -> Operation:
    def run(comm: Communicator, everyone: AllMetadata) -> CountTotals:
        wishes = frozenset(each.wish for each in everyone)
        terms, batches = ({each[field] for each in everyone if each[field]} for field in (0, 1))
        if len(terms) != 1 or len(batches) > 1 or any(each.is_missing for each in everyone):
            return CountTotals(None, wishes)
        summed = on_device([*[0] * (len(*terms) - 1), rows]) if counts is None else counts
        comm.allreduce([summed], Reduction())
        return CountTotals(summed, wishes)

    operation = Operation(header, run, own)
    operation.on_host_if_equal = counts is None
    return operation


def on_device(counts: Sequence[Count]) -> Tensor:
    if (device := world.device()).type == "cpu":
        return torch.tensor(list(map(float, counts)), dtype=torch.float64, device=device)
    if all(isinstance(count, Tensor) and count.device == device for count in counts):
        return torch.stack(cast(list[Tensor], counts)).double()
    # A copy from the host would wait for the GPU, which a fill does not.
    filled = torch.zeros(len(counts), dtype=torch.float64, device=device)
    for place, count in enumerate(counts):
        if isinstance(count, Tensor) or count:
            filled[place].fill_(count)
    return filled


def plain_if_on_cpu(count: Tensor | float) -> Count:
    """Plain numbers cost less, where reading them costs no wait."""
    return float(count) if not isinstance(count, Tensor) or count.is_cpu else count.double()


def dot(first: Sequence[Count], second: Sequence[Count]) -> Count:
    """Adds up the products. A factor that is the number 0 or 1 costs no kernel."""
    total: Count = 0.0
    for a, b in zip(first, second, strict=True):
        if not (is_same(a, 0) or is_same(b, 0)):
            product = a if is_same(b, 1) else a * b
            total = product if is_same(total, 0) else total + product
    return total


def scaled_part(factor: Count, part: Count, total: Count) -> Count:
    """Returns `factor * part / total`, or 0 where the total is 0 and nothing is left to weight."""
    if isinstance(total, Tensor):  # this takes half the kernels that `unless_zero` would
        return (factor / total).nan_to_num_(math.nan, 0, 0) * part
    return factor * float(part) / total if total else 0.0


def unless_zero(count: Count, otherwise: float) -> Count:
    """Replaces a count of 0."""
    if isinstance(count, Tensor):
        return torch.where(count == 0, otherwise, count)
    return count or otherwise
