"""A ProcessGroup on dpl's engine. Its methods and their names are those that torch calls."""

# torch's stubs also list shorthand overloads, which its own functions do not use.
# mypy: disable-error-code="override, assignment"

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from dpl import _torch
from dpl.comm import builders, tensors, world
from dpl.comm.engine.operation import BareRound, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile_methods
from dpl.compat.torch_distributed import monitored_barrier, work
from dpl.compat.torch_distributed.any_source import Inbox
from dpl.compat.torch_distributed.exchanges import Exchanges, sizes
from dpl.compat.torch_distributed.messages import PeerRoute
from dpl.compat.torch_distributed.options import Options, seconds_of
from dpl.compat.torch_distributed.rank_order import RankOrder
from dpl.compat.torch_distributed.work import Finished, Submitted, profiled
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


def _is_shorthand(inputs: Any) -> bool:
    """Is this one tensor, where torch's functions give a list of them?"""
    return isinstance(inputs, Tensor)


@no_compile_methods
class ProcessGroup(dist.ProcessGroup):
    # What torch asks of a group's backend; see `_get_backend`.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_reconfigure = supports_window = supports_shrinking = False
    supports_abort_hooks = supports_completion_hooks = False
    use_pg_for_symm_mem_rendezvous = False

    def __init__(
        self, scheduler: GroupScheduler, name: str, store: Any, ranks: Sequence[int] = ()
    ) -> None:
        """`ranks` are the scheduler's in the group's own order, if that is another."""
        self._ranks = tuple(ranks) or scheduler.ranks
        self._order = RankOrder(self._ranks)
        self._rank = self._order.group_rank(scheduler.rank)
        super().__init__(self._rank, scheduler.size)  # type: ignore[call-arg]
        self._scheduler, self._name, self._store = scheduler, name, store
        self._description = "undefined"
        self._seconds: float | None = None
        self._calls = 0
        # Not by name: torch may call one group by a different name on each member.
        self._number = next(_numbers.setdefault(scheduler, count()))
        self._channel = "torch.distributed", scheduler.ranks, self._number
        self._build = Exchanges(scheduler, self._channel, self._order)
        self._unfinished: WeakKeyDictionary[Operation, GroupScheduler] = WeakKeyDictionary()
        self._inboxes: dict[int, Inbox] = {}
        header = Header(self._channel, "new_group", (("ranks", self._ranks),))
        scheduler.run(BareRound(header))

    def _start(self, operations: Sequence[Operation], outputs: Tensors, opts: Options) -> Finished:
        if not operations:
            return Finished(outputs)
        return profiled(operations[0].header.kind, self._run, operations, outputs, opts)

    def _run(self, operations: Sequence[Operation], outputs: Tensors, opts: Options) -> Finished:
        """Runs the operations of one call, or submits them if the call is asynchronous."""
        self._calls += 1
        for operation in operations:
            operation.subgroup, operation.timeout = self._number, opts.seconds or self._seconds
        if opts.blocks:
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
        self,
        scheduler: GroupScheduler,
        operations: Sequence[Operation],
        outputs: Tensors,
        source: int | None = None,
    ) -> Submitted:
        for operation in operations:
            self._unfinished[scheduler.submit(operation)] = scheduler
        return Submitted(scheduler, operations, outputs, source)

    # Collectives. What follows their tensors is for `Options`.

    def allreduce(self, tensors: Any, *args: Any, **kwargs: Any) -> Finished:
        return self.allreduce_coalesced([_only(tensors)], *args, **kwargs)

    def allreduce_coalesced(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Finished:
        opts = Options(*args, **kwargs)
        return self._start([self._build.all_reduce(tensors, opts.op)], tensors, opts)

    def reduce(self, tensors: Any, *args: Any, **kwargs: Any) -> Finished:
        own, opts = _only(tensors), Options(*args, **kwargs)
        return self._start([self._build.reduce(own, opts.op, opts.root)], [own], opts)

    def broadcast(self, tensors: Any, *args: Any, **kwargs: Any) -> Finished:
        own, opts = _only(tensors), Options(*args, **kwargs)
        return self._start([self._build.broadcast(own, opts.root)], [own], opts)

    def barrier(self, *args: Any, **kwargs: Any) -> Finished:
        return self._start([builders.barrier(self._channel)], [], Options(*args, **kwargs))

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Finished:
        if _is_shorthand(inputs):
            outputs, inputs = [outputs], [inputs]
        gathers = [
            self._build.all_gather(parts, own) for parts, own in zip(outputs, inputs, strict=True)
        ]
        written = [part for parts in outputs for part in parts]
        return self._start(gathers, written, Options(*args, **kwargs))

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

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Finished:
        if _is_shorthand(outputs):
            outputs, inputs = [outputs], [inputs]
        opts = Options(*args, **kwargs)
        scatters = [
            self._build.reduce_scatter(out, parts, opts.op)
            for out, parts in zip(outputs, inputs, strict=True)
        ]
        return self._start(scatters, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self.reduce_scatter([output], [[input]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        return self.reduce_scatter(outputs, [[input] for input in inputs], opts)

    def gather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Finished:
        own, opts = _only(inputs), Options(*args, **kwargs)
        outputs = [outputs] if _is_shorthand(inputs) else outputs
        parts = _only(outputs) if opts.root == self._rank else []
        return self._start([self._build.gather(parts, sizes(parts), own, opts.root)], parts, opts)

    def gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Finished:
        opts = Options(*args, **kwargs)
        parts = [output] if opts.root == self._rank else []
        counts = self._build.counts_in(parts, input, "gather_single", "output") if parts else []
        return self._start([self._build.gather(parts, counts, input, opts.root)], parts, opts)

    def scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Finished:
        own, opts = _only(outputs), Options(*args, **kwargs)
        inputs = [inputs] if _is_shorthand(outputs) else inputs
        parts = _only(inputs) if opts.root == self._rank else []
        return self._start([self._build.scatter(own, parts, opts.root)], [own], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Finished:
        operation = self._build.all_to_all(outputs, sizes(outputs), inputs, sizes(inputs))
        return self._start([operation], outputs, Options(opts))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> Finished:
        received = self._split(output, output_split_sizes)
        sent = self._split(input, input_split_sizes)
        operation = self._build.all_to_all([output], received, [input], sent)
        return self._start([operation], [output], Options(*args, **kwargs))

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size = self._scheduler.size
        rows = rows or [len(tensor) // size] * size
        if sum(rows) != len(tensor) or min(rows) < 0:
            raise ValueError(f"all_to_all_single cannot split {len(tensor)} rows into {rows}")
        return [number * tensor.shape[1:].numel() for number in rows]

    # Between two ranks.

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Finished:
        return profiled("send", self._transfer, _only(tensors), dstRank, tag, True)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Finished:
        return profiled("recv", self._transfer, _only(tensors), srcRank, tag, False)

    def _transfer(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Finished:
        self._calls += 1
        route = self._route(tag, peer, sends)
        message = route.message(tensor, self._seconds)
        return self._submit(route.pair, [message], [tensor], None if sends else peer)

    def _route(self, tag: Hashable, peer: int, sends: bool) -> PeerRoute:
        if peer == self._rank:
            raise ValueError(f"rank {peer} cannot send to itself or receive from itself")
        return PeerRoute(self._channel, self._scheduler.ranks[self._order.index(peer)], tag, sends)

    def recv_anysource(self, outputs: Tensors, tag: int = 0) -> Finished:
        tensors.check(tensor := _only(outputs), written=True)
        if not tensor.is_cpu:
            raise ValueError("recv from any source takes a tensor on the CPU; else give src")
        if not (peers := [peer for peer in range(len(self._ranks)) if peer != self._rank]):
            raise ValueError("this group has no other rank to receive from")
        self._calls += 1
        inbox = self._inboxes.get(tag) or self._inboxes.setdefault(
            tag, Inbox({peer: self._route(tag, peer, sends=False) for peer in peers})
        )
        return profiled("recvAnySource", inbox.receive, tensor, self._seconds)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Names all late ranks in either case, since that takes no longer."""
        default = self._seconds or dist.default_pg_timeout.total_seconds()
        seconds = default if timeout is None else timeout.total_seconds()
        route = partial(self._route, monitored_barrier.TAG)
        monitored_barrier.monitored_barrier(self._ranks, self._rank, route, seconds)

    # Groups made from this one.

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        members = [self._scheduler.ranks[self._order.index(rank)] for rank in ranks]
        if self._rank not in ranks:
            return None
        name = group_name or f"{self._name}:split:{list(ranks)}"
        store = dist.PrefixStore(f"{name}/", self._store)  # type: ignore[attr-defined]
        return _group_of(members, name, group_desc or f"{self._description}:split", store)

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        """Makes a group of the job's `size` ranks that give this store, in the order they come."""
        keys = [f"dpl/merge/{rank}" for rank in range(size)]
        if (rank := store.add("dpl/merge", 1) - 1) >= size:
            raise ValueError(f"more than {size} ranks have given this store to merge_remote_group")
        store.set(keys[rank], str(world.rank()))
        store.wait(keys, timeout or dist.default_pg_timeout)
        members = [int(store.get(key)) for key in keys]
        name, description = group_name or f"{self._name}:merge", f"{self._description}:merge"
        return _group_of(members, name, group_desc or description, store)

    # The names in torch's earlier releases, which libraries still call.

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    new_window = _missing("one-sided windows", "use send and recv")
    reconfigure = get_reconfigure_handle = _missing("reconfigure", "use dpl-run --max-restarts")
    _start_coalescing = _missing("coalescing on a device", "leave out `device`")
    _end_coalescing = _start_coalescing
    _register_on_completion_hook = _missing("completion hooks", "use Work.get_future")
    _wait_for_pending_works = _missing("_wait_for_pending_works", "use Work.wait")
    register_pre_hook = register_post_hook = register_abort_hook = _missing(
        "hooks on a group", "torch.profiler and dpl-run --timeline show each call"
    )
    unregister_pre_hook = unregister_post_hook = unregister_abort_hook = register_pre_hook

    # The group itself.

    def shutdown(self) -> None:
        """Waits for the operations that the script has left, as peers need them. dpl stays up."""
        for inbox in self._inboxes.values():
            inbox.close()
        if sys.exception() is None:
            for operation, scheduler in list(self._unfinished.items()):
                with suppress(DplError):
                    scheduler.wait(operation)

    def abort(self) -> None:
        self._unfinished.clear()

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = seconds_of(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on all members, so they have nothing to agree on."""

    def _has_hooks(self) -> bool:
        return False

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

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in dict.fromkeys(["cpu", world.device().type])]


def _group_of(members: Sequence[int], name: str, description: str, store: Any) -> ProcessGroup:
    if len(set(members)) < len(members) or max(members) >= world.size():
        raise ValueError(f"a group needs distinct ranks of this job, not {list(members)}")
    group = ProcessGroup(world.engine().among(tuple(sorted(members))), name, store, members)
    group.setGroupDesc(description)
    return group


monitored_barrier.admit(ProcessGroup)
_torch.keep_flight_recorder_off(ProcessGroup)
