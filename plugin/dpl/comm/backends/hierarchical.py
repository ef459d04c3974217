"""The hierarchical backend: shared memory inside each host, and MPI or Gloo between their leaders.

A host's leader is its first rank. Data crosses the network once per host, whatever its ranks.
"""

from collections.abc import Sequence

from torch import Tensor

from dpl.comm.backends.base import HostBackend, Range, Reduction
from dpl.comm.backends.network import NetworkBackend, widening_halves
from dpl.comm.backends.shm import ShmBackend


class HierarchicalBackend(HostBackend):
    overlaps = True

    def __init__(
        self,
        flat: NetworkBackend,
        local: ShmBackend,
        leaders: NetworkBackend | None,
        hosts: list[list[int]],
    ) -> None:
        """`hosts` lists each host's ranks, in the leaders' order. `flat` spans all ranks."""
        super().__init__(flat.rank, flat.size)
        self._flat, self._local, self._leaders, self._hosts = flat, local, leaders, hosts
        self._place = {
            rank: (host, local_rank)
            for host, ranks in enumerate(hosts)
            for local_rank, rank in enumerate(ranks)
        }
        self._host = self._place[self.rank][0]
        self._hosts_hold_runs = list(self._place) == sorted(self._place)

    def agree(self, digest: int) -> bool:
        # No operation has the digest 0, so a host that gives it disagrees.
        digest = digest if self._local.agree(digest) else 0
        agreed = self._leaders is not None and self._leaders.agree(digest) and digest != 0
        # The leader's answer: the others give 1, and it agrees with them or not.
        alone = self._local.size == 1
        return agreed if alone else self._local.agree(int(agreed or self._leaders is None))

    @widening_halves
    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> None:
        self._local.reduce(tensors, 0, how._replace(divisor=1.0, norm=False))
        if self._leaders is not None:
            self._leaders.allreduce(tensors, how._replace(weight=1.0))
        self._share(tensors, 0)

    def reduce_scatter(
        self, source: Tensor, owned: Sequence[Range], out: Tensor, how: Reduction
    ) -> None:
        # In one hop, half precision is rounded only once.
        if not self._hosts_hold_runs or how.widens(source.dtype):
            return self._flat.reduce_scatter(source, owned, out, how)
        spans = self._spans(owned)
        low, high = spans[self._host]
        hosts_part = source.new_empty((high - low) // source.itemsize)
        if self._local.size > 1:
            total = source.new_empty(source.numel() if self._leaders else 0)
            to_leader = [(0, 0)] * self._local.size
            to_leader[0] = 0, source.nbytes
            self._local.reduce_scatter(source, to_leader, total, how._replace(divisor=1.0))
            source, how = total, how._replace(weight=1.0)
        if self._leaders is not None:
            self._leaders.reduce_scatter(source, spans, hosts_part, how)
        self._share([hosts_part], 0)
        begin, end = ((offset - low) // out.itemsize for offset in owned[self.rank])
        out.view(-1).copy_(hosts_part[begin:end])

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        host, local_root = self._place[root]
        if host == self._host:
            self._share(tensors, local_root)
        if self._leaders is not None:
            self._leaders.broadcast(tensors, host)
        if host != self._host:
            self._share(tensors, 0)

    def allgather(self, tensors: Sequence[Tensor], owned: Sequence[Range]) -> None:
        if not self._hosts_hold_runs:
            return self._flat.allgather(tensors, owned)
        self._local.allgather(tensors, [owned[rank] for rank in self._hosts[self._host]])
        if self._leaders is not None:
            self._leaders.allgather(tensors, self._spans(owned))
        self._share(tensors, 0)

    def alltoall(
        self, source: Tensor, sent: Sequence[Range], out: Tensor, received: Sequence[Range]
    ) -> None:
        self._flat.alltoall(source, sent, out, received)

    def _spans(self, owned: Sequence[Range]) -> list[Range]:
        return [(owned[ranks[0]][0], owned[ranks[-1]][1]) for ranks in self._hosts]

    def _share(self, tensors: Sequence[Tensor], local_root: int) -> None:
        if self._local.size > 1:
            self._local.broadcast(tensors, local_root)

    def close(self) -> None:
        for backend in (self._leaders, self._local, self._flat):
            if backend is not None:
                backend.close()
