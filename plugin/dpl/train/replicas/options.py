"""Compares the options of the ranks' parameter groups."""

from typing import Any

from torch import Tensor

from dpl.errors import MismatchError, disagreement
from dpl.train.replicas.replica import Replica

Options = tuple[tuple[int, str, Any], ...]


def of(replica: Replica, everything: bool) -> Options:
    """Lists the options to compare: all, or just the learning rates, which LR schedulers change."""
    groups = replica.optimizer.param_groups
    return tuple(
        (index, key, repr(value.tolist()) if isinstance(value, Tensor) else value)
        for index in replica.shared_groups
        for key in (groups[index] if everything else ("lr",))
        if _is_comparable(value := groups[index].get(key), everything)
    )


def _is_comparable(value: Any, may_wait: bool) -> bool:
    """Reading a GPU tensor makes the host wait, which it does anyway where it compares all."""
    if isinstance(value, tuple):
        return all(isinstance(item, int | float | str) for item in value)
    if isinstance(value, Tensor):
        return value.is_cpu or may_wait
    return isinstance(value, int | float | str)


def first_difference(held: dict[int, Options]) -> tuple[tuple[int, str], dict[int, str]] | None:
    """Finds an option that all ranks list, with other values. `held` is by global rank."""
    if len(set(held.values())) == 1:
        return None
    values = {rank: {(index, key): v for index, key, v in each} for rank, each in held.items()}
    for place in next(iter(values.values())):
        if all(place in each for each in values.values()):
            sides = {rank: repr(each[place]) for rank, each in values.items()}
            if len(set(sides.values())) > 1:
                return place, sides
    return None


def error(place: tuple[int, str], sides: dict[int, str], where: str | None) -> MismatchError:
    return disagreement(
        f"the replicas have drifted apart: option {place[1]!r} of parameter group {place[0]} "
        f"differs {where}",
        sides,
        "Give a scheduler the same numbers on all ranks, such as dpl.average(loss).",
    )
