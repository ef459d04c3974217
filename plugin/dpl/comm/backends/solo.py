"""The backend of a group of one, which needs neither MPI nor shared memory."""

from collections.abc import Sequence

from torch import Tensor

from dpl.comm.backends.base import HostBackend, Range, Reduction


class SoloBackend(HostBackend):
    overlaps = False

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def agree(self, digest: int) -> bool:
        return True

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> None:
        for tensor in tensors:
            if how.weight == 0:
                tensor.detach().zero_()
            elif how.weight != how.divisor:
                tensor.detach().mul_(how.weight / how.divisor)

    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        self.allreduce([out.view(-1).copy_(source.view(-1))], how)

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        pass

    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        pass

    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        out.copy_(source)

    def close(self) -> None:
        pass
