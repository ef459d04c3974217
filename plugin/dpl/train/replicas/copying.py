"""Makes the ranks' copies of a model and an optimizer equal to one rank's."""

import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch, messages
from dpl.comm import tensors, world
from dpl.comm.backends.communicator import Communicator
from dpl.comm.builders import by_rank, gather_packed
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.errors import disagreement
from dpl.train.dtensors import is_dtensor, replicated_shards
from dpl.train.replicas.inventory import Named, is_plain, is_writable
from dpl.train.replicas.local import is_local

PER_PARAMETER = ("params", "param_names")  # the entries of a parameter group that are no options


def broadcast_fused(comm: Communicator, values: Iterable[Tensor], root: int) -> None:
    """Broadcasts in place, inside an operation. Like batch norm, it does not tell autograd."""
    by_device: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in values:
        by_device[tensor.get_device()].append(tensor)
    for together in by_device.values():
        plain = [tensors.plain(tensor) for tensor in together]
        comm.broadcast(plain, root)
        for tensor, copy in zip(together, plain, strict=True):
            if copy is not tensor and comm.rank != root:
                tensor.data.copy_(copy)


def describe(name: str, tensor: Tensor) -> str:
    return f"{name}, {tuple(tensor.shape)}, {tensor.dtype}, {tensor.device.type}"


def plain_parts(name: str, tensor: Tensor) -> Named:
    """Lists the plain tensors that hold a tensor's values, as far as they can be found."""
    if nn.parameter.is_lazy(tensor) or is_plain(tensor):
        return [(name, tensor)]
    if is_dtensor(tensor):  # each rank holds other values
        return []
    parts: dict[str, Any] = {}
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # as in quantized models
        parts = vars(tensor)
    elif tensor.is_sparse:
        parts = {"indices": _torch.stored_indices(tensor), "values": _torch.stored_values(tensor)}
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = {"rows": tensor.crow_indices(), "columns": tensor.col_indices()}
        parts["values"] = tensor.values()
    inner = [(key, part) for key, part in parts.items() if isinstance(part, Tensor)]
    return [each for key, part in inner for each in plain_parts(f"{name}.{key}", part)]


def copy_tensors(
    scheduler: GroupScheduler, header: Header, named: Sequence[tuple[str, Tensor]], root: int
) -> None:
    """Overwrites the tensors with the root's, or names the first in which the ranks differ."""
    for name, tensor in named:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy and has no shape yet; run one forward pass first")
        tensors.check(tensor)
    listing = tuple(describe(name, tensor) for name, tensor in named)
    site = call_site()

    def run(comm: Communicator, all_metadata: AllMetadata) -> None:
        if len(all_metadata) > 1:
            rows = zip_longest(*by_rank(all_metadata), fillvalue="no further tensor")
            first = next(row for row in rows if len(set(row)) > 1)
            sides = zip(scheduler.ranks, first, comm.compare(site), strict=True)
            topic = f"the ranks' models differ in {header.kind}, first in"
            raise disagreement(topic, {rank: f"{text} at {where}" for rank, text, where in sides})
        broadcast_fused(comm, (tensor for _, tensor in named), root)

    scheduler.run(Operation(header, run, listing))


@torch.no_grad()
def copy_shards(named: Named) -> None:
    """Collective: under hybrid sharding, gives each shard the values of its first replica."""
    for mesh, dim, shards in replicated_shards(named):
        for shard in (shard for _, shard in shards if is_plain(shard)):
            values = shard.to(mesh.device_type).contiguous()
            dist.broadcast(values, group=mesh.get_group(dim), group_src=0)
            shard.copy_(values)


class _TensorsApart(messages.Packer):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.places: dict[int, int] = {}
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or not is_writable(value) or not tensors.is_dense(value):
            return None
        if id(value) not in self.places:
            self.places[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self.places[id(value)]


def copy_of(scheduler: GroupScheduler, header: Header, value: Any, root: int) -> Any:
    """Returns the root's data. Its tensors travel fused, and keep their strides."""
    held: list[Tensor] = []

    def pack() -> bytes:
        if scheduler.rank != root:
            return b""
        packer = _TensorsApart(file := io.BytesIO())
        packer.dump(value)
        held.extend(packer.tensors)
        geometry = [(t.shape, t.stride(), t.dtype, t.is_cpu) for t in held]
        return messages.dumps((file.getvalue(), geometry))

    skeleton, geometry = messages.loads(gather_packed(scheduler, header, pack)[root])
    if scheduler.rank != root:
        held = [
            torch.empty_strided(
                shape, strides, dtype=dtype, device="cpu" if cpu else world.device()
            )
            for shape, strides, dtype, cpu in geometry
        ]
    scheduler.run(Operation(header, lambda comm, _: broadcast_fused(comm, held, root)))
    if scheduler.rank == root:
        return value
    return messages.Unpacker(skeleton, scheduler.device, held).load()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in PER_PARAMETER}


def copy_optimizer(
    scheduler: GroupScheduler, header: Header, optimizer: Optimizer, root: int
) -> None:
    """Copies the root's state and options in place, since scripts may hold the parameter groups.

    What is no data, such as a function among the options, stays each rank's own.
    """
    parameters = [p for p in parameters_of(optimizer) if not is_local(p)]
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    shared = [key for key in optimizer.state if not (is_local(key) or is_dtensor(key))]
    states = []
    kept: dict[Any, dict[Any, Any]] = {}  # of each state that is replaced
    for key in filter(_is_data, shared):
        if _is_data(state := optimizer.state[key]):
            kept[key] = {}
        elif isinstance(state, dict):
            state, kept[key] = _data_apart(state)
        else:
            continue
        states.append((places.get(id(key)), None if id(key) in places else key, state))
    groups = [
        group
        for group in optimizer.param_groups
        if not (group["params"] and all(map(is_local, group["params"])))
    ]
    own_options = [_data_apart(options_of(group))[0] for group in groups]
    states, options = copy_of(scheduler, header, (states, own_options), root)
    if scheduler.rank == root:
        return
    for key in kept:
        del optimizer.state[key]
    for place, key, state in states:
        key = key if place is None else parameters[place]
        optimizer.state[key] = state | kept[key] if kept.get(key) else state
    for group, own, values in zip(groups, own_options, options, strict=True):
        for key in own.keys() - values.keys():
            del group[key]
        group.update({key: _written_into(group.get(key), v) for key, v in values.items()})


def _data_apart(entries: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Returns the entries that can travel, and the others."""
    others = {key: value for key, value in entries.items() if not _is_data(value)}
    return {key: value for key, value in entries.items() if key not in others}, others


def _is_data(value: Any) -> bool:
    try:
        if not isinstance(value, Tensor):
            _TensorsApart(io.BytesIO()).dump(value)
    except TypeError:
        return False
    return True


def _written_into(own: Any, theirs: Any) -> Any:
    """Keeps a tensor among the options, such as `lr`, since scripts change those in place."""
    if type(own) in (tuple, list) and type(own) is type(theirs) and len(own) == len(theirs):
        return type(own)(map(_written_into, own, theirs))
    if isinstance(own, Tensor) and isinstance(theirs, Tensor):
        is_alike = (own.shape, own.dtype, own.device) == (theirs.shape, theirs.dtype, theirs.device)
        return tensors.write_back(own, theirs) if is_alike else theirs
    return theirs
