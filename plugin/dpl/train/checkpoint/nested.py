"""Walks the dicts, lists and tuples of a state dict. Unlike torch's pytree, it keeps metadata."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

Keys = tuple[Any, ...]  # the way to a leaf


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict) or type(value) in (list, tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*keys, key))
    else:
        yield keys, value


def map_leaves(change: Callable[[Keys, Any], Any], value: Any, keys: Keys = ()) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, each, (*keys, n)) for n, each in enumerate(value))
    if not isinstance(value, dict):
        return change(keys, value)
    changed = copy.copy(value)  # keeps its class, and a state dict's metadata
    for key, each in value.items():
        changed[key] = map_leaves(change, each, (*keys, key))
    return changed


def describe(name: str, keys: Keys) -> str:
    return repr(name) + "".join(f"[{key!r}]" for key in keys)
