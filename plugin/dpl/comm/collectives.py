"""The blocking collectives that scripts call. `root`, `src` and `dst` are global ranks."""

from collections.abc import Sequence
from operator import index
from typing import Any, TypeVar, cast

from torch import Tensor

from dpl.comm import builders
from dpl.comm.engine.operation import Header
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.comm.world import USER, Group, engine, scheduler_of
from dpl.errors import name_ranks

T = TypeVar("T")


def index_in(scheduler: GroupScheduler, rank: int, role: str) -> int:
    """Where the global `rank` stands in the scheduler."""
    if index(rank) not in scheduler.ranks:
        raise ValueError(f"{role} must be one of {name_ranks(scheduler.ranks)}, not {rank}")
    return scheduler.ranks.index(index(rank))


@no_compile
def allreduce(tensor: Tensor, op: str = "sum", *, group: Group | None = None) -> Tensor:
    """Combines a tensor over the ranks, element by element and in place.

    Collective. All ranks get the same bits.

    Args:
        tensor: This rank's values. Its shape and dtype must be the same on all ranks.
        op: `"sum"`, `"mean"`, `"min"`, `"max"` or `"prod"`.
        group: The ranks that take part. By default, all.

    Returns:
        `tensor` itself.

    Example:
        total = dpl.allreduce(torch.tensor([dpl.rank() + 1]))
        assert total.tolist() == [3]
    """
    scheduler = scheduler_of(group)
    scheduler.run(builders.Allreduce(scheduler, USER, tensor, op))
    return tensor


@no_compile
def broadcast(tensor: Tensor, root: int = 0, *, group: Group | None = None) -> Tensor:
    """Overwrites a tensor on every rank with the root's.

    Collective.

    Args:
        tensor: The source on the root, and the target elsewhere. Its shape and dtype must be the
            same on all ranks.
        root: The global rank that sends.
        group: The ranks that take part. By default, all.

    Returns:
        `tensor` itself.

    Example:
        values = dpl.broadcast(torch.tensor([dpl.rank()]), root=1)
        assert values.tolist() == [1]
    """
    scheduler = scheduler_of(group)
    scheduler.run(builders.broadcast(scheduler, USER, tensor, index_in(scheduler, root, "root")))
    return tensor


@no_compile
def reduce_scatter(tensor: Tensor, op: str = "sum", *, group: Group | None = None) -> Tensor:
    """Combines a tensor over the ranks, and gives each rank its part of the rows.

    Collective.

    Args:
        tensor: This rank's values, which stay unchanged. Its shape and dtype must be the same on
            all ranks.
        op: `"sum"`, `"mean"`, `"min"`, `"max"` or `"prod"`.
        group: The ranks that take part. By default, all.

    Returns:
        A new tensor with this rank's rows. If they do not divide evenly, the first ranks get one
        more.

    Example:
        rows = dpl.reduce_scatter(torch.tensor([1, 2, 3]))
        assert rows.tolist() == ([2, 4] if dpl.rank() == 0 else [6])
    """
    scheduler = scheduler_of(group)
    return cast(Tensor, scheduler.run(builders.reduce_scatter(scheduler, USER, tensor, op)))


@no_compile
def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None = None, *, group: Group | None = None
) -> Tensor:
    """Sends each rank its part of a tensor's rows, and joins the parts that arrive.

    Collective.

    Args:
        tensor: The rows to send, with those for the first rank first.
        splits: How many rows go to each rank. By default they are divided evenly, and the first
            ranks get any left over.
        group: The ranks that take part. By default, all.

    Returns:
        A new tensor with the rows received, in their senders' order.

    Example:
        received = dpl.alltoall(torch.tensor([1, 2, 3]), splits=[1, 2])
        assert received.tolist() == ([1, 1] if dpl.rank() == 0 else [2, 3, 2, 3])
    """
    scheduler = scheduler_of(group)
    return cast(Tensor, scheduler.run(builders.alltoall(scheduler, USER, tensor, splits))[0])


@no_compile
def send(tensor: Tensor, dst: int, *, group: Group | None = None) -> None:
    """Sends a tensor to one other rank, and returns once that rank has received it.

    Not collective: only `dst` takes part, by calling `dpl.recv`. Since both calls block, a ring
    needs one rank that receives first.

    Args:
        tensor: The values to send.
        dst: The receiver's global rank.
        group: A group that holds both ranks; the receiver gives the same. By default, the whole
            job.

    Example:
        if dpl.rank() == 0:
            dpl.send(torch.ones(3), dst=1)
        elif dpl.rank() == 1:
            dpl.recv(torch.empty(3), src=0)
    """
    pair = _pair_with(dst, "dst", group)
    pair.run(builders.transfer(pair, (USER, scheduler_of(group).key), tensor, pair.rank))


@no_compile
def recv(tensor: Tensor, src: int, *, group: Group | None = None) -> Tensor:
    """Overwrites a tensor with the next one that another rank sends to this one.

    Not collective: only `src` takes part, by calling `dpl.send`.

    Args:
        tensor: The target, with the shape and dtype of the tensor sent.
        src: The sender's global rank.
        group: A group that holds both ranks; the sender gives the same. By default, the whole job.

    Returns:
        `tensor` itself.

    Example:
        if dpl.rank() == 0:
            assert dpl.recv(torch.empty(1), src=1).item() == 7
        elif dpl.rank() == 1:
            dpl.send(torch.tensor([7.0]), dst=0)
    """
    pair = _pair_with(src, "src", group)
    pair.run(builders.transfer(pair, (USER, scheduler_of(group).key), tensor, 1 - pair.rank))
    return tensor


def _pair_with(peer: int, role: str, group: Group | None) -> GroupScheduler:
    scheduler = scheduler_of(group)
    if index_in(scheduler, peer, role) == scheduler.rank:
        raise ValueError(f"{role} must be another rank than this one, which is {peer}")
    return engine().pair(index(peer))


@no_compile
def barrier(*, group: Group | None = None) -> None:
    """Waits until all ranks have called it.

    Collective. It does not wait for work that is queued on a GPU.

    Args:
        group: The ranks that take part. By default, all.

    Example:
        if dpl.rank() == 0:
            torch.save(torch.arange(10), "prepared.pt")
        dpl.barrier()
        prepared = torch.load("prepared.pt")
    """
    scheduler_of(group).run(builders.barrier(USER))


@no_compile
def broadcast_object(obj: T, root: int = 0, *, group: Group | None = None) -> T:
    """Gives every rank the root's Python object.

    Collective. The object travels by cloudpickle, so lambdas work too. A GPU tensor inside it
    arrives on this rank's device.

    Args:
        obj: The object to send. It is ignored on the other ranks.
        root: The global rank that sends.
        group: The ranks that take part. By default, all.

    Returns:
        `obj` itself on the root, and a copy of it elsewhere.

    Example:
        config = dpl.broadcast_object({"lr": 0.1} if dpl.rank() == 0 else None)
        assert config == {"lr": 0.1}
    """
    scheduler = scheduler_of(group)
    source = index_in(scheduler, root, "root")
    header = Header(USER, "broadcast_object", (("root", scheduler.ranks[source]),))
    return cast(
        T, builders.gather_objects(scheduler, header, obj, scheduler.rank == source)[source]
    )


@no_compile
def allgather_object(obj: Any, *, group: Group | None = None) -> list[Any]:
    """Gives every rank all ranks' Python objects.

    Collective. The objects travel by cloudpickle, so lambdas work too.

    Args:
        obj: This rank's object.
        group: The ranks that take part. By default, all.

    Returns:
        A list of the objects, in rank order.

    Example:
        assert dpl.allgather_object(f"rank {dpl.rank()}") == ["rank 0", "rank 1"]
    """
    return builders.gather_objects(scheduler_of(group), Header(USER, "allgather_object"), obj)
