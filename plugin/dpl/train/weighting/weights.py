"""Keeps each rank's weight, and averages values by it. pass_weight.py applies it to a pass.

A rank's *weight* is the number of samples or tokens that its loss is a mean over.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import reduce
from numbers import Integral
from operator import or_
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.comm.world import Group
from dpl.errors import DplError
from dpl.train.group import TrainingGroup, Weight, training_group, training_groups
from dpl.train.losses import loss_terms
from dpl.train.losses.loss_terms import Head
from dpl.train.sums import sum_over_ranks
from dpl.train.weighting.backward_call import BackwardCall

if TYPE_CHECKING:
    from dpl.train.microbatches.loop import MicrobatchLoop

_EMPTY_TERM = (
    "a term of this loss is a mean over nothing on some rank, which makes that rank's whole loss "
    "NaN. The other terms have other counts, so take the sum of dpl.average(term) for each."
)


def _microbatch_loops() -> list["MicrobatchLoop"]:
    """Lists this thread's latest loops over a batch's microbatches, in any group."""
    loops = (each.tracker.microbatch_loop for each in training_groups() if each.tracker)
    return [loop for loop in loops if loop and loop.is_this_threads]


def running_loops() -> list["MicrobatchLoop"]:
    return [loop for loop in _microbatch_loops() if loop.weight is not None]


def can_carry_gradients(owner: TrainingGroup, name: str, objection: str) -> bool:
    """Tells the running loops of a collective that sends gradients back, as batch norm does.

    Such a collective needs each rank's whole share at once, so it is refused over several
    microbatches. The result is False where --no-strict lets that pass.
    """
    for loop in running_loops():
        if loop.parts > 1:
            owner.objections.refuse(objection)
            return False
        if owner.scheduler.size > 1:
            loop.communicator, loop.carries_gradients = name, True
    return True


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
def begin_step(owner: TrainingGroup) -> None:
    """Collective: catches up after a skipped pass, and now and then compares the ranks' loaders."""
    for loop in _microbatch_loops():
        refuse_in_inner_loop("step()", "Call it once that loop has run to its end.")
        loop.check_finished()
    if owner.tracker:
        owner.tracker.begin_step(owner.is_joined)


def head_of_result(value: Any, group: Group | None) -> tuple[Head | None, float]:
    """Reads a loss that still has its graph, unless the script has said how much that counts.

    It also returns the number of samples that the loss is over.
    """
    if not has_graph(value):
        return None, 0
    owner = training_group(group)
    batch = owner.tracker.in_use_by_rows if owner.tracker and owner.scheduler.size > 1 else None
    declaring = [each for each in owner.steppers if each.settings.loss_reduction != "auto"]
    if batch is None or BackwardCall([value], [], (), ExitStack()).reached(declaring):
        return None, 0
    head = loss_terms.read_head(value, rows=batch.rows)
    return head, batch.rows_in(head)


def has_graph(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1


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

    Collective. A rank at weight 0 is left out, so its value may be NaN. On a `dpl.DataLoader`, a
    loss that still has its graph is weighted by its own count, as with `ignore_index`.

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
    size = value.numel()
    # A single value may be a loss, and has room for its counts as well.
    terms = torch.zeros(6 if size == 1 else size + 1, dtype=wide, device=value.device)
    head, rows = head_of_result(value, group) if own > 0 else (None, 0)
    counted = head if head and head.means and not head.is_by_sample(rows) else None
    if own > 0:
        terms[:size] = value.detach().reshape(-1)
        terms[size : size + 1].fill_(1)
        if counted:
            _add_counts(terms, counted, own)
        terms[: size + 1] *= own
    sum_over_ranks(terms, "average", group, name)
    inexact = value.is_floating_point() or value.is_complex()
    mean = terms[:size] / terms[size]
    if size == 1 and (counted or not own > 0):
        _, all_rows, product, count, counted_rows, empty_rows = terms.unbind()
        has_counts = counted_rows == all_rows
        mean = torch.where(has_counts, product / count, mean)
        owner = training_group(group)
        # step() averages a closure's loss even if the script has no use for that.
        if not any(each.is_stepping for each in owner.steppers):
            # Where a term is over nothing on all ranks, one process has NaN too.
            is_partly_empty = (empty_rows != 0) & (empty_rows != all_rows)
            is_lost = mean.isnan()[0] & is_partly_empty & ~has_counts
            owner.objections.refuse_if(is_lost, _EMPTY_TERM, owner.scheduler.rank == 0)
    return mean.reshape(value.shape).to(value.dtype if inexact else torch.get_default_dtype())


def _add_counts(terms: Tensor, head: Head, rows: float) -> None:
    """Fills in the value times its count, and the count.

    Then come the rows if that count is all terms', and the rows if some term is over nothing.
    """
    value, _, product, count, counted_rows, empty_rows = terms.unbind()
    count.fill_(head.means[0].weight)
    product.copy_(torch.where(count == 0, 0, value * count))  # a mean over nothing is NaN
    counted_rows.fill_(head.has_one_count())
    empty_rows.fill_(reduce(or_, [mean.weight == 0 for mean in head.means]))
    terms[4:] *= rows
