"""Keeps each rank's weight, and averages values by it. pass_weight.py applies it to a pass.

A rank's *weight* is the number of samples or tokens that its loss is a mean over.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.comm.world import Group
from dpl.errors import DplError
from dpl.train.group import Weight, training_group, training_groups
from dpl.train.sums import sum_over_ranks

if TYPE_CHECKING:
    from dpl.train.microbatches.loop import MicrobatchLoop


def _microbatch_loops() -> list["MicrobatchLoop"]:
    """Lists this thread's latest loops over a batch's microbatches, in any group."""
    loops = (each.tracker.microbatch_loop for each in training_groups() if each.tracker)
    return [loop for loop in loops if loop and loop.is_this_threads]


def running_loops() -> list["MicrobatchLoop"]:
    return [loop for loop in _microbatch_loops() if loop.weight is not None]


def refuse_in_inner_loop(what: str, remedy: str) -> None:
    if running_loops():
        raise DplError(
            f"{what} cannot run inside the loop over a batch's microbatches, of which the ranks "
            f"may have different numbers. {remedy}"
        )


@no_compile
def current(group: Group | None) -> Weight:
    return training_group(group).weight


@no_compile
def begin_pass(group: Group | None, accumulating: bool) -> None:
    """Completes the weight of a pass that has reached the model. Collective under a `weight_fn`.

    With `accumulating` the gradients are scaled as they arrive, so the total must be known now.
    """
    if tracker := training_group(group).tracker:
        tracker.begin_pass(accumulating)


@contextmanager
def pass_over(inputs: Any, group: Group | None) -> Iterator[None]:
    """Makes all backward calls inside count as one pass, over the batch that `inputs` are of."""
    tracker = training_group(group).tracker
    with tracker.pinning(inputs) if tracker else nullcontext():
        begin_pass(group, accumulating=True)
        yield


@no_compile
def begin_step(group: Group | None, joined: bool) -> None:
    """Collective: catches up after a skipped pass, and now and then compares the ranks' loaders."""
    refuse_in_inner_loop("step()", "Call it once that loop has run to its end.")
    for loop in _microbatch_loops():
        loop.check_finished()
    if tracker := training_group(group).tracker:
        tracker.begin_step(joined)


@no_compile
def closure_loss(loss: Any, group: Group | None) -> Any:
    """Collective: averages a closure's loss, under the weights of the batches that it ran over."""
    owner = training_group(group)
    if any(each.is_stepping and each.loss_reduction == "sum" for each in owner.steppers.values()):
        counts = float(owner.weight.own > 0)
        return weighted_mean(loss, counts, group) * total_of(counts, group)
    return owner.tracker.closure_loss(loss) if owner.tracker else average(loss, group=group)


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
    own, owner = checked(n), training_group(group)
    if owner.tracker:
        owner.tracker.before_set_weight(n)
    counted = 0.0 if owner.weight.filler else float(own)
    total = total_of(counted, group)
    weight = owner.weight._replace(own=counted, total=total)
    if owner.tracker:
        owner.tracker.declare(float(own), weight)
    else:
        owner.assign(weight)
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


def of_result(value: Any, group: Group | None, for_many_batches: bool = False) -> Weight:
    """Returns the weight of the batch or microbatch that `value` is a result of."""
    for loop in _microbatch_loops():
        if loop.weight is not None:
            return Weight(loop.weight, math.nan, filler=loop.is_filler)
    tracker = training_group(group).tracker
    return tracker.weight_of(value, for_many_batches) if tracker else current(group)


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
