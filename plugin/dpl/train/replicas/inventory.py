"""Lists a model's parameters and buffers, and notices cheaply when that list is out of date."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpl import _torch
from dpl.comm import _native, cuda, tensors
from dpl.train.replicas import local

Named = list[tuple[str, Tensor]]
_OF_FSDP = "_dpl_sharded_parameters"
_SCRIPTED_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")


class Buffer(NamedTuple):
    """A buffer's place. Modules often put a new tensor there."""

    name: str
    module: nn.Module
    key: str

    @property
    def value(self) -> Tensor | None:
        buffers = _torch.own_buffers(self.module)
        return buffers[self.key] if self.key in buffers else None  # noqa: SIM401 (TorchScript's)

    @property
    def persistent(self) -> bool:
        return self.key not in _torch.non_persistent(self.module)

    @property
    def is_norm_statistic(self) -> bool:
        scripted_from = getattr(self.module, "original_name", "")  # TorchScript's
        return isinstance(self.module, _torch.NormBase) or scripted_from in _SCRIPTED_NORMS


def leave_to_fsdp(module: nn.Module, shards: dict[str, Tensor]) -> None:
    """FSDP puts a plain tensor in a shard's place for a while, which is still FSDP's to reduce."""
    if shards:
        vars(module)[_OF_FSDP] = shards


def is_plain(tensor: Tensor) -> bool:
    """Says whether the tensor's values lie in memory that dpl can read and overwrite."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_quantized or nn.parameter.is_lazy(tensor))
        and (tensor.is_cpu or tensor.device.type == cuda.DEVICE_TYPE)
    )


def is_writable(tensor: Tensor) -> bool:
    """Says whether a buffer can be overwritten. Sparse and expanded ones count as constants."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return False
    return not tensors.is_expanded(tensor)


class Inventory:
    """What one walk of a model found. Parameters and buffers are those that the ranks share."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: Named = []
        self.sharded: Named = []  # the DTensors of fully_shard
        self.buffers: list[Buffer] = []
        self.local_names: set[str] = set()  # of modules, parameters and buffers; "" is the model
        self.modules: dict[int, nn.Module] = {}  # by id
        self.has_batch_norm = False
        self._walk(model)
        # A buffer counts by its name alone. TorchScript's modules have no dicts, and cannot change.
        self._members = [
            each
            for children, parameters, buffers in map(_torch.members_of, self.modules.values())
            if isinstance(parameters, dict)
            for each in (children, parameters, buffers.keys() if buffers else buffers)
        ]
        # torch.utils.swap_tensors leaves a parameter its identity, but not its attributes' dict.
        self._tensors = [parameter for _, parameter in self.parameters]
        self._identities = _native.identities_of(self._members, self._tensors)
        # These are held, so that nothing else gets one of their addresses.
        self._seen = [
            [*each.values()] if isinstance(each, dict) else [*each] for each in self._members
        ]
        self._seen.append(list(map(vars, self._tensors)))
        self._lazy = [tensor for tensor in self._tensors if nn.parameter.is_lazy(tensor)]
        self._model = model
        self._first = [(name.split("."), vars(p)) for name, p in self.parameters[:1]]

    def _walk(self, model: nn.Module) -> None:
        named: dict[int, tuple[str, Tensor]] = {}
        visited = self.modules
        for path, module in model.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            self.local_names.update(prefix + name for name in local.local_names(module))
            if local.is_local(module) or (path and path.rpartition(".")[0] in self.local_names):
                self.local_names.add(path)
            if isinstance(module, _torch.BatchNorm):
                self.has_batch_norm = True
                if path in self.local_names:
                    local.mark(module)  # it may have no weight to carry the mark
            _, parameters, buffers = _torch.members_of(module)
            for key, tensor in (*parameters.items(), *buffers.items()):
                name = prefix + key
                if path in self.local_names or name in self.local_names:
                    self.local_names.add(name)
                    if key in parameters and tensor is not None:
                        local.mark(tensor)
                elif local.is_local(tensor):
                    self.local_names.add(name)
                    local.mark_names(module, [key])  # for the tensors that will take its place
                elif key not in parameters:
                    self.buffers += [] if id(module) in visited else [Buffer(name, module, key)]
                elif key in (shards := vars(module).get(_OF_FSDP, {})):
                    self.sharded += [] if id(module) in visited else [(name, shards[key])]
                elif tensor is not None:
                    named.setdefault(id(tensor), (name, tensor))
            visited[id(module)] = module
        # Again, since a tied weight may be local under a later name.
        self.parameters = [each for each in named.values() if not local.is_local(each[1])]

    def is_outdated(self) -> bool:
        if _native.identities_of(self._members, self._tensors) != self._identities:
            return True
        return bool(self._lazy) and not all(map(nn.parameter.is_lazy, self._lazy))

    def first_is_outdated(self) -> bool:
        """Looks at one parameter, which is enough to see that all of them have been replaced."""
        for path, attributes in self._first:
            found: Any = self._model
            for key in path:
                found = getattr(found, key, None)
            return getattr(found, "__dict__", None) is not attributes
        return False
