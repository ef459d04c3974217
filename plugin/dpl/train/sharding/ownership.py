"""Divides parameters' elements among the ranks, and gathers them again, in one of two ways."""

from torch import Tensor

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.comm.tensors import flat
from dpl.train.sharding import plan

# A smaller tensor is packed with others, since each part of a transfer has a fixed cost.
_LEAST_BLOCK_BYTES = 256 << 10
# Kernels read whole vectors only from addresses that are multiples of this.
_ALIGNMENT = 16


class OneRange:
    """Gives each rank one range. It suits the CPU, whose backends read many tensors as one."""

    def __init__(self, parameters: list[Tensor], size: int) -> None:
        self._parameters = parameters
        self._lengths = [parameter.numel() for parameter in parameters]
        self._owned = plan.even_ranges(self._lengths, size)
        itemsize = parameters[0].itemsize
        self._owned_bytes = [(begin * itemsize, end * itemsize) for begin, end in self._owned]

    def owned_by(self, rank: int) -> list[plan.ElementRange]:
        return plan.ranges_within(self._lengths, self._owned[rank])

    def make_views(self) -> None:
        """It needs none: the backend reads the parameters themselves."""

    def gather(self, comm: Communicator) -> None:
        comm.allgather(self._parameters, self._owned_bytes)


class EvenBlocks:
    """Gives each rank an equal part of each block of memory, as NCCL's all-gather needs.

    Every rank owns a part of each large tensor, which is gathered where it lies. Small tensors, and
    the last few elements of the large ones, are packed into one more block.
    """

    def __init__(self, parameters: list[Tensor], size: int) -> None:
        self._parameters, self._size = parameters, size
        lengths, itemsize = [parameter.numel() for parameter in parameters], parameters[0].itemsize
        self._blocks, self._rest = plan.blocks(
            lengths, size, _LEAST_BLOCK_BYTES // itemsize, _ALIGNMENT // itemsize
        )
        rest_lengths = [span.end - span.begin for span in self._rest]
        padding = -sum(rest_lengths) % size
        self._packed = parameters[0].data.new_zeros(sum(rest_lengths) + padding)
        self._packed_parts = self._packed.split([*rest_lengths, padding])[:-1]
        self.make_views()

    def owned_by(self, rank: int) -> list[plan.ElementRange]:
        divided = [*([block] for block in self._blocks), self._rest]
        return [own for spans in divided for own in plan.part_of(spans, rank, self._size)]

    def make_views(self) -> None:
        """Lists what `gather` sends, in the memory in which the parameters lie now."""
        self._rest_views = list(map(self._elements, self._rest))
        self._sent = list(map(self._elements, self._blocks))
        self._sent += [self._packed] if self._rest else []

    def gather(self, comm: Communicator) -> None:
        if self._rest:
            _torch.foreach_copy_(self._packed_parts, self._rest_views)
        if self._sent:
            comm.allgather_each(self._sent)
        if self._rest:
            _torch.foreach_copy_(self._rest_views, self._packed_parts)

    def _elements(self, span: plan.ElementRange) -> Tensor:
        return flat(self._parameters[span.tensor])[span.begin : span.end]
