"""Plain tensors on a device that is not the CPU. Each operation runs on a CPU view of their memory.

This builds on torch's experimental hooks for backends written in Python.
"""

from functools import cache, partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from gpu.double import ordering

TYPE = "sim"
aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ALLOCATING = {aten.empty.memory_format, aten.empty_strided.default}
_MIXING_DEVICES = {aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_}
_READ_BY_HOST = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}
_libraries = []


def register():
    _setup_privateuseone_for_python_backend(TYPE)
    everything, chosen = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    for op in (aten.copy_, aten.convolution, aten.convolution_backward, aten.native_layer_norm):
        chosen.impl(op.default, partial(_run, op.default), "PrivateUse1")
    _libraries.extend((everything, chosen))
    torch.Tensor.record_stream = lambda tensor, stream: _block(tensor).recorded.add(stream)


def _block(tensor):
    return tensor.untyped_storage().block


def _on_host(tensor):
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(_block(tensor).memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = tensor.untyped_storage()
    if storage.data_ptr() != memory.data_ptr() or not hasattr(storage, "block"):
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), tensor.device, memory.nbytes()
        )
        storage.block = ordering.Block(memory)
    geometry = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *geometry)
    return tensor


def _access(tensor, writes):
    begin = tensor.storage_offset() * tensor.itemsize
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((length - 1) * stride for length, stride in steps) if tensor.numel() else 0
    return _block(tensor), begin, begin + extent * tensor.itemsize, writes


@cache
def _parameters(op):
    return {a.name: bool(a.alias_info and a.alias_info.is_write) for a in op._schema.arguments}


def _run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    given, accesses, from_host = {}, [], {}

    def lower(value, writes):
        if isinstance(value, list | tuple):
            return [lower(item, writes) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            from_host[id(value)] = value
            return value
        host = _on_host(value)
        given[id(host)] = value, host, writes
        return host

    def lift(value):
        if isinstance(value, list | tuple):
            return type(value)(map(lift, value))
        if not isinstance(value, torch.Tensor) or id(value) in from_host:
            return value
        if id(value) in given:
            return given[id(value)][0]
        made = _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        if op in _ALLOCATING:
            value.untyped_storage().fill_(0xFF)  # NaN, for whoever reads before writing
        else:
            accesses.append(_access(made, True))
        return made

    written = _parameters(op)
    lowered = [lower(value, writes) for value, writes in zip(args, written.values(), strict=False)]
    named = {name: lower(value, written[name]) for name, value in kwargs.items()}
    if op.overloadpacket not in _MIXING_DEVICES and any(t.dim() for t in from_host.values()):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    stream = ordering.current.stream
    if op not in _ALLOCATING:
        stream.catch_up()
    result = lift(op(*lowered, **named))
    for tensor, host, writes in given.values():
        if writes and (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
            _point_at(tensor, host)
        accesses.append(_access(tensor, writes))
    stream.queue(op, accesses)
    blocking_copy = (
        op is aten.copy_.default and from_host and not any([*args[2:], *kwargs.values()])
    )
    if blocking_copy or op.overloadpacket in _READ_BY_HOST:
        stream.synchronize()
    return result
