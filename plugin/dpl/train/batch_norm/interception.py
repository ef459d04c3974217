"""Synchronizes torch's own batch norm layers, and leaves the model as it is.

torch has no hook that could replace a layer's result, and a change to the model would travel with
its copies and pickles. So the first wrapped optimizer wraps the call of torch's base class. During
that call a torch function mode replaces `F.batch_norm`, which also reaches the subclasses that have
a `forward` of their own. Other uses of that function, as to standardize weights, are left alone.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.train.batch_norm import compiled, places
from dpl.train.batch_norm.exchange import LayerPlace
from dpl.train.batch_norm.function import NormArguments, batch_norm
from dpl.train.group import training_group
from dpl.train.replicas.local import is_local_layer


class _Replacing(TorchFunctionMode):
    def __init__(self, replacement: Callable[[Any, NormArguments], Tensor], where: Any) -> None:
        self._replacement, self._where = replacement, where

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and (given := NormArguments(*args, **kwargs)).training:
            return self._replacement(self._where, given)
        return func(*args, **kwargs)


def synchronized(place: LayerPlace | None) -> AbstractContextManager[object]:
    return nullcontext() if place is None else _Replacing(batch_norm, place)


@functools.cache
def wrap_plain_layers(apart_from: type) -> None:
    """`apart_from` is a class that synchronizes itself, as torch's SyncBatchNorm is."""
    compiled.register()

    @no_compile
    def call_eagerly(plain: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any) -> Any:
        with synchronized(places.of_plain_layer(places.address_of(layer))):
            return plain(*args, **kwargs)

    def call(plain: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any) -> Any:
        is_plain = layer.training and not isinstance(layer, (apart_from, nn.SyncBatchNorm))
        if not is_plain or is_local_layer(layer):
            return plain(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return call_eagerly(plain, layer, args, kwargs)
        if (constants := compiled.constants_of(id(layer))) is None:
            return plain(*args, **kwargs)
        with _Replacing(compiled.batch_norm, constants):
            return plain(*args, **kwargs)

    _torch.wrap_calls_of_batch_norm(call)


@functools.cache
def wrap_torchs_sync_layer() -> None:
    """Without a process group it is plain batch norm, and with one it knows no weights."""
    plain_forward = nn.SyncBatchNorm.forward

    @no_compile
    def synchronize(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor | None:
        if (place := places.of_torchs_sync_layer(layer)) is None:
            return None
        with synchronized(place):
            return _torch.BatchNorm.forward(layer, input)

    @functools.wraps(plain_forward)
    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        output = synchronize(self, input) if self.training else None
        return plain_forward(self, input) if output is None else output

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]


def warn_of_torchs_layer(optimizer: object, remedy: str) -> None:
    """For another interface's optimizer: while it lives, the layer warns once if it is plain."""
    wrap_torchs_sync_layer()
    training_group(None).models.batch_norm_remedies[optimizer] = remedy
