"""A ProcessGroup on dpl's engine. Its methods and their names are those that torch calls."""

# torch's stubs also list shorthand overloads, which its own functions do not use.
# mypy: disable-error-code="override, assignment"

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from dpl.comm import builders, world
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile_methods
from dpl.compat.torch_distributed import work
from dpl.compat.torch_distributed.exchanges import Exchanges, sizes
from dpl.compat.torch_distributed.reduce_ops import ReduceOp
from dpl.compat.torch_distributed.work import Finished, Submitted
from dpl.errors import DplError

Tensors = list[Tensor]
_numbers: WeakKeyDictionary[GroupScheduler, Iterator[int]] = WeakKeyDictionary()


def _missing(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"the dpl backend has no {name}; {advice}")

    return refuse


def _only(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"the dpl backend takes one tensor per rank, not {len(tensors)}")
    return tensors[0]


def _op(opts: Any) -> ReduceOp:
    return ReduceOp("SUM") if opts is None else ReduceOp.of(getattr(opts, "reduceOp", opts))


@no_compile_methods
class ProcessGroup(dist.ProcessGroup):
    # What torch asks of a group's backend; see `_get_backend`.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_reconfigure = supports_window = False

    def __init__(self, scheduler: GroupScheduler, name: str, store: Any) -> None:
        super().__init__(scheduler.rank, scheduler.size)  # type: ignore[call-arg]
        self._scheduler, self._name, self._store = scheduler, name, store
        self._description = "undefined"
        # Not by name: torch may call one group by a different name on each member.
        self._number = next(_numbers.setdefault(scheduler, count()))
        self._channel = "torch.distributed", scheduler.ranks, self._number
        self._build = Exchanges(scheduler, self._channel)
        self._unfinished: WeakKeyDictionary[Operation, GroupScheduler] = WeakKeyDictionary()
        scheduler.run(Operation(Header(self._channel, "new_group"), lambda comm, metadata: None))

    def _start(self, operations: Sequence[Operation], outputs: Tensors, opts: Any) -> Finished:
        """Runs the operations of one call, or submits them if the call is asynchronous."""
        for operation in operations:
            operation.subgroup = self._number
        if not getattr(opts, "asyncOp", True):
            for operation in operations:
                self._scheduler.run(operation)
            return Finished(outputs)
        submitted = self._submit(self._scheduler, operations, outputs)
        # Even in shared memory, where nothing overlaps: were DDP to block for each bucket, every
        # rank's hiccups would add up.
        if work.in_backward():
            work.wait_at_end_of_backward(submitted)
        return submitted

    def _submit(
        self, scheduler: GroupScheduler, operations: Sequence[Operation], outputs: Tensors
    ) -> Submitted:
        for operation in operations:
            self._unfinished[scheduler.submit(operation)] = scheduler
        return Submitted(scheduler, operations, outputs)

    def _root(self, opts: Any) -> int:
        return self._member(getattr(opts, "rootRank", opts) or 0)

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self._scheduler.size:
            raise ValueError(f"this group has no rank {rank}; its size is {self._scheduler.size}")
        return rank

    # Collectives.

    def allreduce(self, tensors: Any, opts: Any = None) -> Finished:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Finished:
        return self._start([self._build.all_reduce(tensors, _op(opts))], tensors, opts)

    def reduce(self, tensors: Any, opts: Any) -> Finished:
        own = _only(tensors)
        return self._start([self._build.reduce(own, _op(opts), self._root(opts))], [own], opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Finished:
        own = _only(tensors)
        return self._start([self._build.broadcast(own, self._root(opts))], [own], opts)

    def barrier(self, opts: Any = None) -> Finished:
        return self._start([builders.barrier(self._channel)], [], opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Finished:
        gathers = [
            self._build.all_gather(parts, own) for parts, own in zip(outputs, inputs, strict=True)
        ]
        return self._start(gathers, [part for parts in outputs for part in parts], opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Finished:
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self.allgather([[output]], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        return self.allgather([[output] for output in outputs], inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Finished:
        scatters = [
            self._build.reduce_scatter(out, parts, _op(opts))
            for out, parts in zip(outputs, inputs, strict=True)
        ]
        return self._start(scatters, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self.reduce_scatter([output], [[input]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        return self.reduce_scatter(outputs, [[input] for input in inputs], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Finished:
        own, root = _only(inputs), self._root(opts)
        parts = _only(outputs) if root == self._scheduler.rank else []
        return self._start([self._build.gather(parts, sizes(parts), own, root)], parts, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Finished:
        root = self._root(opts)
        parts = [output] if root == self._scheduler.rank else []
        counts = self._build.counts_in(parts, input, "gather_single", "output") if parts else []
        return self._start([self._build.gather(parts, counts, input, root)], parts, opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Finished:
        own, root = _only(outputs), self._root(opts)
        parts = _only(inputs) if root == self._scheduler.rank else []
        return self._start([self._build.scatter(own, parts, root)], [own], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Finished:
        operation = self._build.all_to_all(outputs, sizes(outputs), inputs, sizes(inputs))
        return self._start([operation], outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Finished:
        received, sent = self._split(output, output_rows), self._split(input, input_rows)
        operation = self._build.all_to_all([output], received, [input], sent)
        return self._start([operation], [output], opts)

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size = self._scheduler.size
        rows = rows or [len(tensor) // size] * size
        if sum(rows) != len(tensor) or min(rows) < 0:
            raise ValueError(f"all_to_all_single cannot split {len(tensor)} rows into {rows}")
        return [number * tensor.shape[1:].numel() for number in rows]

    # Between two ranks.

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Finished:
        return self._transfer(_only(tensors), dst, tag, sends=True)

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> Finished:
        return self._transfer(_only(tensors), src, tag, sends=False)

    def _transfer(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Finished:
        if self._member(peer) == self._scheduler.rank:
            raise ValueError(f"rank {peer} cannot send to itself or receive from itself")
        pair = world.engine().pair(self._scheduler.ranks[peer])
        source = pair.rank if sends else 1 - pair.rank
        build = Exchanges(pair, (*self._channel, source, tag))
        operation = build.broadcast(tensor, source, f"send/recv with tag {tag}")
        operation.any_thread = True
        return self._submit(pair, [operation], [tensor])

    # The names in torch's earlier releases, which libraries still call.

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    recv_anysource = _missing("recv from any source", "give src")
    monitored_barrier = _missing("monitored_barrier", "every wait names the ranks that are late")
    split_group = _missing("split_group", "use new_group")
    merge_remote_group = _missing("merge_remote_group", "use new_group")
    set_timeout = _missing("set_timeout", "use dpl-run --stall-timeout")
    new_window = _missing("one-sided windows", "use send and recv")
    reconfigure = get_reconfigure_handle = _missing("reconfigure", "use dpl-run --max-restarts")
    _start_coalescing = _missing("coalescing on a device", "leave out `device`")

    # The group itself.

    def shutdown(self) -> None:
        """Waits for the operations that the script has left, as peers need them. dpl stays up."""
        if sys.exception() is None:
            for operation, scheduler in list(self._unfinished.items()):
                with suppress(DplError):
                    scheduler.wait(operation)

    def abort(self) -> None:
        self._unfinished.clear()

    def getBackendName(self) -> str:
        return "dpl"

    def _get_backend_name(self) -> str:
        return "dpl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in dict.fromkeys(["cpu", world.device().type])]
