"""Sends and receives between two members of a process group, on the scheduler of that pair."""

from collections.abc import Hashable

from torch import Tensor

from dpl.comm import world
from dpl.comm.engine.operation import Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.compat.torch_distributed.exchanges import Exchanges
from dpl.compat.torch_distributed.rank_order import RankOrder

_IN_A_PAIR = RankOrder((0, 1))


class PeerRoute:
    """One direction between this rank and a peer, for one tag. Its messages match in order."""

    def __init__(
        self, channel: tuple[Hashable, ...], peer: int, tag: Hashable, sends: bool
    ) -> None:
        """`channel` is the process group's, and `peer` a global rank."""
        self.pair: GroupScheduler = world.engine().pair(peer)
        self._source = self.pair.rank if sends else 1 - self.pair.rank
        self.channel = *channel, self._source, tag
        self._kind = tag if isinstance(tag, str) else f"send/recv with tag {tag}"

    def message(self, tensor: Tensor, seconds: float | None = None) -> Operation:
        build = Exchanges(self.pair, self.channel, _IN_A_PAIR)
        operation = build.broadcast(tensor, self._source, self._kind)
        operation.any_thread, operation.timeout = True, seconds
        return operation
