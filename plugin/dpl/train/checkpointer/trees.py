"""Takes nested state apart into its leaves, and copies it."""

import io
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpl.train.checkpoint.file_format import unloadable
from dpl.train.checkpointer import chunks

Place = tuple[str | int, ...]  # the keys that lead to a leaf; a number indexes a list
_IMMUTABLE = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}


def key_of(place: Place) -> str:
    return ".".join(map(str, place))


def leaves(tree: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Descends as torch does, but keeps whole what the places alone would not rebuild."""
    if _is_branch(tree):
        for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(each, (*place, key))
    else:
        yield place, tree


def _is_branch(tree: Any) -> bool:
    if type(tree) is list:
        return any(isinstance(each, Tensor) or _is_branch(each) for each in tree)
    return type(tree) in (dict, OrderedDict) and {*map(type, tree)} == {str}


def copied(value: Any, name: str) -> Any:
    """Returns a copy that shares no memory. Refuses what could not be loaded safely."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind in (list, tuple):
        return kind(copied(each, name) for each in value)
    if kind in (dict, OrderedDict, Counter):
        return kind({copied(key, name): copied(each, name) for key, each in value.items()})
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if isinstance(value, Tensor) and chunks.can_chunk(value):
        return value.detach().clone()
    try:
        return torch.load(encode(value), weights_only=True)
    except Exception as error:
        raise unloadable(name, error) from None


def encode(leaf: Any) -> io.BytesIO:
    torch.save(leaf, data := io.BytesIO())
    data.seek(0)
    return data
