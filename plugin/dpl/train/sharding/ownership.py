"""Divides parameters' elements among the ranks, and gathers them again, in one of two ways."""

from torch import Tensor

from dpl.comm.backends.communicator import Communicator
from dpl.comm.tensors import copy_each, flat
from dpl.train.sharding import plan

# A smaller tensor is packed with others, since each part of a transfer has a fixed cost.
_LEAST_BLOCK_BYTES = 256 << 10
# Kernels read whole vectors only from addresses that are multiples of this.
_ALIGNMENT = 16


class OneRange:
    """Gives each rank one range. It suits the CPU, whose backends read many tensors as one."""

    def __init__(self, parameters: list[Tensor], rank: int, size: int) -> None:
        self._parameters = parameters
        lengths, itemsize = [parameter.numel() for parameter in parameters], parameters[0].itemsize
        ranges = plan.even_ranges(lengths, size)
        self.owned = plan.ranges_within(lengths, ranges[rank])
        self._owned_bytes = [(begin * itemsize, end * itemsize) for begin, end in ranges]

    def make_views(self) -> None:
        """It needs none: the backend reads the parameters themselves."""

    def gather(self, comm: Communicator) -> None:
        comm.allgather(self._parameters, self._owned_bytes)


class EvenBlocks:
    """Gives each rank an equal part of each block of memory, as NCCL's all-gather needs.

    Every rank owns a part of each large tensor, which is gathered where it lies. Small tensors, and
    the last few elements of the large ones, are packed into one more block.
    """

    def __init__(self, parameters: list[Tensor], rank: int, size: int) -> None:
        self._parameters = parameters
        lengths, itemsize = [parameter.numel() for parameter in parameters], parameters[0].itemsize
        self._blocks, rest = plan.blocks(
            lengths, size, _LEAST_BLOCK_BYTES // itemsize, _ALIGNMENT // itemsize
        )
        # Each rank fills its own part of the packed block, and reads the parts around that.
        before, own, after = plan.split_at_rank(rest, rank, size)
        self._rest = before + own + after
        self._own_rest = slice(len(before), len(before + own))
        self.owned = [plan.split_at_rank([block], rank, size)[1][0] for block in self._blocks] + own
        rest_lengths = [span.end - span.begin for span in self._rest]
        padding = -sum(rest_lengths) % size
        self._packed = parameters[0].data.new_zeros(sum(rest_lengths) + padding)
        self._received = list(self._packed.split([*rest_lengths, padding])[:-1])
        self._sent = _take(self._received, self._own_rest)
        self.make_views()

    def make_views(self) -> None:
        """Lists what `gather` copies, in the memory in which the parameters lie now."""
        self._others_views = list(map(self._elements, self._rest))
        self._own_views = _take(self._others_views, self._own_rest)
        self._gathered = list(map(self._elements, self._blocks))
        self._gathered += [self._packed] if self._rest else []

    def gather(self, comm: Communicator) -> None:
        copy_each(self._sent, self._own_views)
        if self._gathered:
            comm.allgather_each(self._gathered)
        copy_each(self._others_views, self._received)

    def _elements(self, span: plan.ElementRange) -> Tensor:
        return flat(self._parameters[span.tensor])[span.begin : span.end]


def _take(views: list[Tensor], places: slice) -> list[Tensor]:
    """Removes some of the views from the list, and returns them."""
    taken = views[places]
    del views[places]
    return taken
