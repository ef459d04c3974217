"""Turns state into values that `torch.load(weights_only=True)` reads, and back."""

import copy
import io
import pickle
import re
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from dpl.errors import DplError
from dpl.train.checkpoint import chunks
from dpl.train.dtensors import is_dtensor

IMMUTABLE = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_TYPE = "dpl.type"  # the key that marks a dict as standing for something else


def encoded(state: Any, name: str, copies: Callable[[Tensor], bool] = lambda _: False) -> Any:
    """Returns a copy that shares only the tensors for which `copies` is false.

    It refuses what could not be loaded safely.
    """
    copied: dict[int, Tensor] = {}  # so that tied tensors stay tied

    def encode(value: Any) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if isinstance(value, Tensor):
            if copies(value) and id(value) not in copied:
                copied[id(value)] = copy_of(value, name)
            return copied.get(id(value), value)
        if kind in (list, tuple):
            return kind(map(encode, value))
        if isinstance(value, dict):
            made = {} if kind is dict else _emptied(value, name)
            for key, each in value.items():
                made[_scalar(key, name)] = encode(each)
            return made
        if kind is Namespace:
            return {_TYPE: "Namespace", "value": encode(vars(value))}
        if isinstance(value, Path):
            return {_TYPE: "Path", "value": str(value)}
        return value if kind is chunks.Chunked else _scalar(value, name)

    return encode(state)


def decoded(value: Any) -> Any:
    """Undoes `encoded`. It reuses the dicts."""
    if type(value) in (list, tuple):
        return type(value)(map(decoded, value))
    if not isinstance(value, dict):
        return value
    for key, each in value.items():
        value[key] = decoded(each)
    if _TYPE not in value:
        return value
    return Path(value["value"]) if value[_TYPE] == "Path" else Namespace(**value["value"])


def _emptied(mapping: dict[Any, Any], name: str) -> dict[Any, Any]:
    made = copy.copy(mapping)  # keeps its class, and a state dict's metadata
    made.clear()
    return made if type(made) in (OrderedDict, Counter) else reloaded(made, name)


def _scalar(value: Any, name: str) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if type(value) is tuple:
        return tuple(_scalar(each, name) for each in value)
    return value if type(value) in IMMUTABLE else reloaded(value, name)


def copy_of(tensor: Tensor, name: str) -> Any:
    return moved(tensor, tensor.device) if chunks.can_chunk(tensor) else reloaded(tensor, name)


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Returns a copy that is the same kind of tensor."""
    values = tensor.detach().to(device, copy=True)
    made = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    return made.requires_grad_(tensor.requires_grad)


def reloaded(value: Any, name: str) -> Any:
    """Copies a value by saving and loading it, which shows that a checkpoint with it will load."""
    try:
        return torch.load(as_bytes(value), weights_only=True)
    except _Ungathered:
        raise DplError(
            f"cannot save {name!r}: it holds a DTensor where dpl cannot gather it, and each rank "
            "has only a shard. Keep it in a state dict, or in lists, tuples and dicts"
        ) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise DplError(
            f"cannot save {name!r}: torch.load(weights_only=True) would not read it back "
            f"({culprit[1] if culprit else error}). Save tensors, numbers and strings, "
            "or lists, tuples and dicts of them"
        ) from None


def as_bytes(value: Any) -> io.BytesIO:
    serialize(value, data := io.BytesIO())
    data.seek(0)
    return data


def serialize(value: Any, file: IO[bytes]) -> None:
    torch.save(value, file, SimpleNamespace(__name__="pickle", Pickler=_Pickler))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would write this rank's shard alone, and load it without complaint."""
        if is_dtensor(value):
            raise _Ungathered
        return NotImplemented


class _Ungathered(pickle.PicklingError):
    pass
