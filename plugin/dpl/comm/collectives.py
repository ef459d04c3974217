"""The blocking collectives that scripts call. `root`, `src` and `dst` are global ranks."""

from collections.abc import Sequence
from operator import index
from typing import Any, TypeVar, cast

from torch import Tensor

from dpl.comm import operations
from dpl.comm.errors import name_ranks
from dpl.comm.lane import Lane
from dpl.comm.operation import Header
from dpl.comm.uncompiled import uncompiled
from dpl.comm.world import USER, Group, engine, lane_of

T = TypeVar("T")


def index_in(lane: Lane, rank: int, role: str) -> int:
    """Where the global `rank` stands in the lane."""
    if index(rank) not in lane.ranks:
        raise ValueError(f"{role} must be one of {name_ranks(lane.ranks)}, not {rank}")
    return lane.ranks.index(index(rank))


@uncompiled
def allreduce(tensor: Tensor, op: str = "sum", *, group: Group | None = None) -> Tensor:
    """Combines `tensor` over the ranks, in place. Ops: sum, mean, min, max, prod."""
    lane = lane_of(group)
    lane.run(operations.Allreduce(lane, USER, tensor, op))
    return tensor


@uncompiled
def broadcast(tensor: Tensor, root: int = 0, *, group: Group | None = None) -> Tensor:
    """Overwrites `tensor` with the root's."""
    lane = lane_of(group)
    lane.run(operations.broadcast(lane, USER, tensor, index_in(lane, root, "root")))
    return tensor


@uncompiled
def allgather(tensor: Tensor, *, group: Group | None = None) -> Tensor:
    """All ranks' tensors, joined along dim 0. Their lengths may differ."""
    lane = lane_of(group)
    return cast(Tensor, lane.run(operations.allgather(lane, USER, tensor)))


@uncompiled
def reduce_scatter(tensor: Tensor, op: str = "sum", *, group: Group | None = None) -> Tensor:
    """This rank's rows of the combined tensor. The first ranks get any rows left over."""
    lane = lane_of(group)
    return cast(Tensor, lane.run(operations.reduce_scatter(lane, USER, tensor, op)))


@uncompiled
def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None = None, *, group: Group | None = None
) -> Tensor:
    """Sends the next `splits[r]` rows to each rank r, and joins what arrives in rank order."""
    lane = lane_of(group)
    return cast(Tensor, lane.run(operations.alltoall(lane, USER, tensor, splits))[0])


@uncompiled
def send(tensor: Tensor, dst: int, *, group: Group | None = None) -> None:
    """Returns once `dst` has received the tensor."""
    pair = _pair_with(dst, "dst", group)
    pair.run(operations.transfer(pair, (USER, lane_of(group).key), tensor, pair.rank))


@uncompiled
def recv(tensor: Tensor, src: int, *, group: Group | None = None) -> Tensor:
    """Overwrites `tensor` with the next one that `src` sends to this rank."""
    pair = _pair_with(src, "src", group)
    pair.run(operations.transfer(pair, (USER, lane_of(group).key), tensor, 1 - pair.rank))
    return tensor


def _pair_with(peer: int, role: str, group: Group | None) -> Lane:
    lane = lane_of(group)
    if index_in(lane, peer, role) == lane.rank:
        raise ValueError(f"{role} must be another rank than this one, which is {peer}")
    return engine().pair(index(peer))


@uncompiled
def barrier(*, group: Group | None = None) -> None:
    """Returns once all ranks have called it."""
    lane_of(group).run(operations.barrier(USER))


@uncompiled
def broadcast_object(obj: T, root: int = 0, *, group: Group | None = None) -> T:
    """The root's object, by pickling."""
    lane = lane_of(group)
    source = index_in(lane, root, "root")
    header = Header(USER, "broadcast_object", (("root", lane.ranks[source]),))
    return cast(T, operations.gather_objects(lane, header, obj, lane.rank == source)[source])


@uncompiled
def allgather_object(obj: Any, *, group: Group | None = None) -> list[Any]:
    """All ranks' objects in rank order, by pickling."""
    return operations.gather_objects(lane_of(group), Header(USER, "allgather_object"), obj)
