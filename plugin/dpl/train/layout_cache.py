"""Spares Python a loop over every tensor at each step, where only their values have changed.

A list's *layout* is its tensors' shapes, strides, dtypes and devices, and where it holds None.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from dpl.comm import _native

Plan = TypeVar("Plan")
Item = TypeVar("Item")
More = ParamSpec("More")
_MOST_LAYOUTS = 64
_GRADIENT = attrgetter("grad")


def by_layout(
    planner: Callable[Concatenate[list[Any], More], Plan],
) -> Callable[Concatenate[list[Any], More], Plan]:
    """Caches a function that depends only on a list's layout. Its results must hold no tensor."""
    plans: dict[Hashable, Plan] = {}

    @wraps(planner)
    def plan(tensors: list[Any], /, *args: More.args, **kwargs: More.kwargs) -> Plan:
        if (layout := _native.form_of(tensors)) is None:
            return planner(tensors, *args, **kwargs)
        key = layout, args, *kwargs.items()
        try:
            return plans[key]
        except KeyError:
            if len(plans) >= _MOST_LAYOUTS:
                plans.clear()
            return plans.setdefault(key, planner(tensors, *args, **kwargs))

    return plan


def gradients_of(parameters: Iterable[Tensor]) -> list[Any]:
    """Lists each parameter's gradient, or None."""
    return list(map(_GRADIENT, parameters))


def pick(items: Sequence[Item], indices: Iterable[int]) -> list[Item]:
    return list(map(items.__getitem__, indices))


def can_overwrite(tensors: list[Any]) -> bool:
    """Says whether all are plain memory that overlaps nowhere, and that no graph reads."""
    return _native.can_overwrite(tensors)
