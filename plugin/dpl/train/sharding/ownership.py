"""Divides parameters' elements among the ranks, and gathers them again, in one of two ways."""

from collections.abc import Sequence

from torch import Tensor

from dpl.comm.backends.base import ranges_of
from dpl.comm.backends.communicator import Communicator
from dpl.comm.tensors import copy_each, flat
from dpl.train.sharding import plan
from dpl.train.sharding.plan import ElementRange

# A smaller tensor is packed with others, since each part of a transfer has a fixed cost.
_LEAST_BLOCK_BYTES = 256 << 10
# Kernels read whole vectors only from addresses that are multiples of this.
_ALIGNMENT = 16
# A set's parameters in their first order, with None for each that has left the optimizer.
Present = Sequence[Tensor | None]


class OneRange:
    """Gives each rank one range. It suits the CPU, whose backends read many tensors as one."""

    def __init__(self, parameters: list[Tensor], rank: int, size: int) -> None:
        self._lengths = [parameter.numel() for parameter in parameters]
        self._itemsize = parameters[0].itemsize
        self._ranges = plan.even_ranges(self._lengths, size)
        self.owned = plan.ranges_within(self._lengths, self._ranges[rank])

    def point_at(self, parameters: Present) -> None:
        """Says what `gather` is to send."""
        self._parameters = [parameter for parameter in parameters if parameter is not None]
        by_rank = (plan.ranges_within(self._lengths, each) for each in self._ranges)
        present = (_of_present(own, parameters) for own in by_rank)
        self._owned_bytes = ranges_of(
            [self._itemsize * sum(span.length for span in own) for own in present]
        )

    def gather(self, comm: Communicator) -> None:
        comm.allgather(self._parameters, self._owned_bytes)


class EvenBlocks:
    """Gives each rank an equal part of each block of memory, as NCCL's all-gather needs.

    Every rank owns a part of each large tensor, which is gathered where it lies. Small tensors, and
    the last few elements of the large ones, are packed into one more block.
    """

    def __init__(self, parameters: list[Tensor], rank: int, size: int) -> None:
        lengths, itemsize = [parameter.numel() for parameter in parameters], parameters[0].itemsize
        self._blocks, rest = plan.blocks(
            lengths, size, _LEAST_BLOCK_BYTES // itemsize, _ALIGNMENT // itemsize
        )
        # Each rank fills its own part of the packed block, and reads the parts around that.
        before, self._own_rest, after = plan.split_at_rank(rest, rank, size)
        self._others_rest = before + after
        self.owned = [plan.split_at_rank([block], rank, size)[1][0] for block in self._blocks]
        self.owned += self._own_rest
        spans = before + self._own_rest + after
        packed_lengths = [span.length for span in spans]
        padding = -sum(packed_lengths) % size
        self._packed = parameters[0].data.new_zeros(sum(packed_lengths) + padding)
        parts = self._packed.split([*packed_lengths, padding])
        self._packed_parts = dict(zip(spans, parts, strict=False))

    def point_at(self, parameters: Present) -> None:
        """Says what `gather` is to send, and makes views of the memory in which that lies now."""

        def views(spans: list[ElementRange]) -> list[Tensor]:
            found = ((parameters[span.tensor], span) for span in spans)
            return [flat(p)[span.begin : span.end] for p, span in found if p is not None]

        def packed(spans: list[ElementRange]) -> list[Tensor]:
            return [self._packed_parts[span] for span in _of_present(spans, parameters)]

        self._packing = packed(self._own_rest), views(self._own_rest)
        self._unpacking = views(self._others_rest), packed(self._others_rest)
        self._gathered = views(self._blocks) + ([self._packed] if self._packed_parts else [])

    def gather(self, comm: Communicator) -> None:
        copy_each(*self._packing)
        if self._gathered:
            comm.allgather_each(self._gathered)
        copy_each(*self._unpacking)


def _of_present(spans: list[ElementRange], parameters: Present) -> list[ElementRange]:
    return [span for span in spans if parameters[span.tensor] is not None]
