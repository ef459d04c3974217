"""The one walk over a sample, a batch or a result.

It opens sequences, mappings, dataclasses and other objects, with or without slots.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from numbers import Number
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

ARRAYS = (Tensor, np.ndarray)
PLAIN = (str, bytes, bytearray, Number)
Parts = Iterable[tuple[Any, Any]]  # keys and values
Path = tuple[Any, ...]  # the keys that lead to a value

DEPTH = 5  # objects may refer to each other
_SOME_ENTRIES = 16  # of a sequence, which may hold one for each sample
_CLOSED = (*ARRAYS, *PLAIN, nn.Module, type, FunctionType, MethodType, ModuleType)


def parts_of(value: Any) -> Parts | None:
    """Returns None for what is no container."""
    opener = _opener_of(type(value))  # type: ignore[arg-type]
    return opener(value) if opener else None


@lru_cache(maxsize=256)
def _opener_of(kind: type) -> Callable[[Any], Parts] | None:
    if issubclass(kind, _CLOSED):
        return None
    if issubclass(kind, Mapping):
        return kind.items
    if issubclass(kind, Sequence):
        return enumerate
    members = inspect.getmembers_static(kind, lambda each: type(each) is MemberDescriptorType)
    has_slots = any("__slots__" in vars(base) for base in kind.__mro__)
    slots = [name for name, _ in members if has_slots and not name.startswith("__")]
    if not (slots or kind.__dictoffset__):
        return None

    def attributes(value: Any) -> Parts:
        found = {name: getattr(value, name, None) for name in slots}
        found.update(getattr(value, "__dict__", ()))
        # Other private attributes are handles and caches, which differ from process to process.
        holders = *ARRAYS, list, tuple, Mapping
        return [(k, v) for k, v in found.items() if k[0] != "_" or isinstance(v, holders)]

    return attributes


def leaves(value: Any, whole: Any = (), path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields the arrays and other values, each with its path. It does not open the types `whole`.

    A list of strings or numbers is one value, and of another long list it takes only the start.
    """
    parts = None if len(path) == DEPTH or isinstance(value, whole) else parts_of(value)
    if parts is not None and isinstance(value, Sequence):
        is_plain = value and isinstance(value[0], PLAIN) and isinstance(value[-1], type(value[0]))
        parts = None if is_plain else islice(parts, _SOME_ENTRIES)
    if parts is None:
        yield path, value
        return
    for key, part in parts:
        yield from leaves(part, whole, (*path, key))


def arrays_in(value: Any) -> list[Any]:
    parts = value.values() if type(value) is dict else value if type(value) is list else [value]
    if len(parts) <= _SOME_ENTRIES and set(map(type, parts)) == {Tensor}:  # as most batches are
        return list(parts)
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, ARRAYS)]


def tensors_in(value: Any, depth: int = DEPTH) -> Iterator[Tensor]:
    """Yields every tensor, however long the lists are."""
    if isinstance(value, Tensor):
        yield value
    elif depth:
        for _, part in parts_of(value) or ():
            if not isinstance(part, PLAIN):
                yield from tensors_in(part, depth - 1)


def nested(by_path: Mapping[Path, Any]) -> Any:
    """Builds the dicts in which each value lies at its path."""
    if () in by_path:
        return by_path[()]
    tree: dict[Any, Any] = {}
    for (*branches, last), value in by_path.items():
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[last] = value
    return tree
