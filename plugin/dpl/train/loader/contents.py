"""Looks inside samples and collated batches, whatever containers they use."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

ARRAYS = (Tensor, np.ndarray)
_PLAIN = (str, bytes, Number)
_DEPTH = 4
_MOST_PARTS = 16  # of a list, which may hold one for each sample


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields the arrays and other values with the keys that lead to them.

    A list of strings or numbers is one value, since it may be long.
    """
    parts: Any = None
    if isinstance(value, ARRAYS) or len(path) == _DEPTH:
        pass
    elif isinstance(value, list | tuple):
        plain = value and isinstance(value[0], _PLAIN) and isinstance(value[-1], type(value[0]))
        parts = None if plain else enumerate(value[:_MOST_PARTS])
    elif isinstance(value, Mapping):
        parts = value.items()
    elif hasattr(value, "__dict__") and not callable(value):
        parts = vars(value).items()
    elif dataclasses.is_dataclass(value):  # with slots
        parts = ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    if parts is None:
        yield path, value
        return
    for key, part in parts:
        yield from leaves(part, (*path, key))


def arrays_in(value: Any) -> list[Any]:
    parts = value.values() if type(value) is dict else value if type(value) is list else [value]
    if len(parts) <= _MOST_PARTS and set(map(type, parts)) == {Tensor}:  # as most batches are
        return list(parts)
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, ARRAYS)]


def rows_of(batch: Any) -> int | None:
    """Returns the length of dim 0, if all arrays of the batch agree on it."""
    arrays = (each for each in arrays_in(batch) if not getattr(each, "is_nested", False))
    lengths = {each.shape[0] for each in arrays if each.shape}
    return lengths.pop() if len(lengths) == 1 else None


def stacks_samples(collate: Callable[[list[Any]], Any], samples: list[Any]) -> bool | None:
    """Finds out whether `collate` gives a row for each sample that it keeps, by trying it.

    Packed tokens and time-first layouts have other numbers of rows. None: it keeps none of these.
    """
    for sample in samples:
        try:
            rows = [rows_of(collate([copy.deepcopy(sample) for _ in range(n)])) for n in (2, 4)]
        except Exception:  # as many do once they have left out every sample
            continue
        if all(rows):
            return rows == [2, 4]
    return None
