"""Keeps each rank's weight: the number of samples or tokens that its loss is a mean over."""

import math
import threading
from collections.abc import Mapping
from numbers import Integral
from typing import Any, overload

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.comm.world import Group
from dpl.errors import DplError
from dpl.train.group import Weight as Weight
from dpl.train.group import training_group
from dpl.train.sums import sum_over_ranks


class _InnerLoop(threading.local):
    """This thread's loop over a batch's microbatches: see microbatches/passes.py."""

    weight: float | None = None  # of the microbatch under way
    unfinished: str | None = None  # the line of one that was left after a backward pass


inner_loop = _InnerLoop()


def refuse_in_inner_loop(what: str, remedy: str) -> None:
    if inner_loop.weight is not None:
        raise DplError(
            f"{what} cannot run inside the loop over a batch's microbatches, of which the ranks "
            f"may have different numbers. {remedy}"
        )


@no_compile
def current(group: Group | None) -> Weight:
    return training_group(group).weight


def assign(weight: Weight, group: Group | None) -> None:
    training_group(group).assign(weight)


def is_provisional(group: Group | None) -> bool:
    """Says whether the next pass may turn out to have another share than the current weight's."""
    return (source := training_group(group).tracker) is not None and source.is_provisional()


@no_compile
def begin_pass(group: Group | None, accumulating: bool, inputs: Any = None) -> None:
    """Makes the weight that of the batch being trained on. Collective under a `weight_fn`.

    With `accumulating` the gradients are scaled as they arrive, so the total must be known now.
    """
    if source := training_group(group).tracker:
        source.begin_pass(accumulating, inputs)


@no_compile
def begin_step(group: Group | None, joined: bool) -> None:
    """Collective: catches up after a skipped pass, and now and then compares the ranks' loaders."""
    refuse_in_inner_loop("step()", "Call it once that loop has run to its end.")
    if site := inner_loop.unfinished:
        inner_loop.unfinished = None
        raise DplError(
            f"the loop over microbatches at {site} was left before its end, so the gradients are "
            "a part of this rank's own. Let it run to its end before step()."
        )
    if source := training_group(group).tracker:
        source.begin_step(joined)


@no_compile
def closure_loss(loss: Any, group: Group | None) -> Any:
    """Collective: averages a closure's loss, under the weights of the batches that it ran over."""
    source = training_group(group).tracker
    return source.closure_loss(loss) if source else average(loss, group=group)


def checked(n: float | Tensor) -> float:
    own = n.item() if isinstance(n, Tensor) else n
    if not (math.isfinite(own) and own >= 0):
        raise ValueError(f"a weight must be a finite number, 0 or more, not {own}")
    return own


def total_of(own: float, group: Group | None) -> float:
    """Collective: adds up the ranks' weights."""
    summed = torch.tensor([own], dtype=torch.float64, device="cpu")
    return sum_over_ranks(summed, "set_weight", group).item()


@no_compile
def set_weight(n: float | Tensor, *, group: Group | None = None) -> float:
    """Sets how much this rank's loss counts in the gradients and in `dpl.average`.

    Collective. The weight holds until the next call. In a loop over a `dpl.DataLoader`, it holds
    for the batch in use. At first every rank has weight 1.

    Args:
        n: The number of samples or tokens that this rank's loss is a mean over: 0 or more. On a
            rank that holds a loader's filler it counts as 0.
        group: The optimizer's group. By default, all ranks.

    Returns:
        The sum of the ranks' weights.

    Example:
        tokens = dpl.set_weight((y != -100).sum())  # the whole batch's number
        loss_fn(model(x), y).backward()
        opt.step()
    """
    refuse_in_inner_loop("dpl.set_weight()", "Give the loader a weight_fn.")
    own, source = checked(n), training_group(group).tracker
    if source:
        source.before_set_weight(n)
    counted = 0.0 if current(group).filler else float(own)
    total = total_of(counted, group)
    weight = current(group)._replace(own=counted, total=total)
    if source:
        source.declare(float(own), weight)
    else:
        assign(weight, group)
    return int(total) if isinstance(own, Integral) and float(total).is_integer() else total


@overload
def average(value: Tensor, *, group: Group | None = None) -> Tensor: ...
@overload
def average(value: float, *, group: Group | None = None) -> float: ...
@overload
def average(value: Mapping[Any, Any], *, group: Group | None = None) -> dict[Any, Any]: ...
@no_compile
def average(value: float | Tensor | Mapping[Any, Any], *, group: Group | None = None) -> Any:
    """Takes the mean of a value over the ranks, under their current weights.

    Collective. A rank at weight 0 is left out, so its value may be NaN.

    Args:
        value: A number, or a tensor of the same shape on all ranks, such as this rank's loss; or
            a dict of them, with the same keys on all ranks.
        group: The ranks that take part. By default, all.

    Returns:
        A float for a number. For a tensor, a new one of its shape, which carries no gradient.
        For a dict, a dict of those.

    Example:
        dpl.set_weight(3 if dpl.rank() == 0 else 1)
        assert dpl.average(dpl.rank()) == 0.25
    """
    refuse_in_inner_loop("dpl.average()", "Use a dpl.Mean, and compute() it after that loop.")
    return weighted_mean(value, of_result(value, group).own, group)


def of_result(value: Any, group: Group | None) -> Weight:
    """Returns the weight of the batch or microbatch that `value` is a result of."""
    if inner_loop.weight is not None:
        return Weight(inner_loop.weight, math.nan)
    if source := training_group(group).tracker:
        source.before_average(value)
    return current(group)


def weighted_mean(value: Any, own: float, group: Group | None, name: str = "") -> Any:
    """The ranks compare `name`, which tells the entries of a dict apart."""
    if isinstance(value, Mapping):
        keys = sorted(value, key=repr)
        means = {key: weighted_mean(value[key], own, group, f"{name}[{key!r}]") for key in keys}
        return {key: means[key] for key in value}
    if not isinstance(value, Tensor):
        number = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        return float(weighted_mean(number, own, group, name))
    wide = torch.promote_types(value.dtype, torch.float64)
    terms = torch.zeros(value.numel() + 1, dtype=wide, device=value.device)
    if own > 0:
        terms[:-1] = value.detach().reshape(-1)
        terms[-1:].fill_(1)
        terms *= own
    sum_over_ranks(terms, "average", group, name)
    inexact = value.is_floating_point() or value.is_complex()
    mean = terms[:-1] / terms[-1]
    return mean.reshape(value.shape).to(value.dtype if inexact else torch.get_default_dtype())
