"""Saves the position of a rank's own stream through its `state_dict`, for each of its workers."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from dpl.errors import DplError


class Position(TypedDict):
    """Plain values, since checkpoints hold it."""

    # For each worker: {} before its first batch, {"state": ...} after it, or {"ended": True}.
    workers: list[dict[str, Any]]
    next: int  # the worker whose batch comes next


def is_stateful(dataset: Any) -> bool:
    return all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict"))


def beginning(workers: int) -> Position:
    return {"workers": [{}] * max(workers, 1), "next": 0}


def after(position: Position, worker: int, entry: dict[str, Any]) -> Position:
    workers = [entry if n == worker else each for n, each in enumerate(position["workers"])]
    return {"workers": workers, "next": (worker + 1) % len(workers)}


def check_workers(position: Position, workers: int) -> None:
    if len(position["workers"]) != max(workers, 1):
        raise DplError(
            f"this position in mid-epoch is that of {len(position['workers'])} readers of the "
            f"stream, but the loader has num_workers={workers}; resume with the earlier number"
        )


def check_same(found: Position | None, saved: Position) -> None:
    """A stream may begin an epoch elsewhere than it did, as one that goes on where it stopped."""
    if not _is_equal(found, saved):
        raise DplError(
            "reading this stream again has not led to the saved state. If its state_dict() holds "
            "all of its position, shuffle buffer included, give trust_stream_state=True"
        )


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    # An object with no __eq__, such as a random generator, differs from every copy of itself.
    is_comparable = any("__eq__" in vars(kind) for kind in type(one).__mro__[:-1])
    return bool(one == other) if is_comparable else type(one) is type(other)


def entry_of(dataset: Any, ended: bool) -> dict[str, Any]:
    """A stream that has run out may have rewound itself, so its state would replay the epoch."""
    return {"ended": True} if ended else {"state": copy.deepcopy(dataset.state_dict())}


@contextlib.contextmanager
def resumed(dataset: Any, entry: dict[str, Any]) -> Iterator[Any]:
    """Yields what is left of the stream's epoch."""
    if "state" not in entry:
        yield () if entry else dataset
        return
    state, attributes = copy.deepcopy(entry["state"]), getattr(dataset, "__dict__", {})
    before = dict(attributes)
    dataset.load_state_dict(state)
    try:
        yield dataset
    finally:
        # Some, such as Hugging Face's, keep the state and would begin every later epoch there.
        for name in before:
            if attributes.get(name) is state:
                attributes[name] = before[name]
