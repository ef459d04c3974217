"""Lists a replica's tensors whole and by name, and passes their values from one run to the next."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dpl.train import dtensors
from dpl.train.replicas.inventory import Named, is_plain, is_writable
from dpl.train.replicas.replica import Replica
from dpl_launcher.runtime.compare import log


def optimized(replica: Replica) -> Named:
    """Lists the optimizer's parameters that the ranks share, in the model's order."""
    listed = set(map(id, [*replica.optimized, *replica.shards]))
    return [(name, p) for name, p in replica.inventory.sharded + replica.named if id(p) in listed]


def buffers(replica: Replica) -> Named:
    found = ((each.name, each.value) for each in replica.inventory.buffers if each.persistent)
    return [(n, t) for n, t in found if t is not None and is_plain(t) and is_writable(t)]


def whole(tensor: Any) -> Tensor:
    """Collective for a DTensor."""
    tensor = tensor.detach()
    if dtensors.is_dtensor(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    dense: Tensor = tensor.to_dense()
    return dense


def write(path: str, moment: tuple[int, int], name: str, tensor: Tensor) -> None:
    values = tensor.cpu().contiguous()
    # By address, since `numpy()` would forbid the tensor's memory to be resized ever after.
    data = (ctypes.c_char * values.nbytes).from_address(values.data_ptr())
    log.append(path, "tensor", memoryview(data), moment=moment, name=name)


def overwrite(tensors: Iterable[tuple[str, Tensor]], path: str, moment: tuple[int, int]) -> None:
    """Gives a single process the values that the job had at that moment, where they fit."""
    written = (each for each in log.entries(path) if each["kind"] == "tensor")
    by_name = {each["name"]: each for each in written if tuple(each["moment"]) == moment}
    for name, tensor in tensors:
        target = dtensors.shard_of(tensor).data
        if name in by_name and by_name[name]["bytes"] == target.nbytes > 0:
            values = torch.frombuffer(log.data_of(path, by_name[name]), dtype=target.dtype)
            target.copy_(values.view(target.shape))
