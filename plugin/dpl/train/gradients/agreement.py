"""Decides which gradients the ranks reduce, and with what shares. It does not communicate.

The result of a reduction is the sum of share * gradient over the ranks. A gradient that earlier
passes left in `p.grad` is equal on all ranks, and survives because the shares add up to 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dpl.errors import MismatchError, disagreement, list_sides
from dpl.train.group import TrainingGroup, share_of
from dpl.train.records.history import DIFFERENT_BATCHES, SKIPPED_PASS

# How a rank holds one parameter's gradient: None, CONTIGUOUS, its strides, or Sparse.
CONTIGUOUS = True


@dataclass(frozen=True)
class Sparse:
    dims: int


Storage = bool | tuple[int, ...] | Sparse | None
Layout = tuple[Storage, ...]


class GradState(NamedTuple):
    """Describes one rank's gradients for one optimizer."""

    layout: Layout
    fingerprint: int  # of the parameters' sizes and dtypes, and which are embeddings
    local: bool  # from passes under no_sync(), already scaled for a share of 1/N
    stale: tuple[int, ...] = ()  # buckets sent early whose gradients have changed since
    reserved: tuple[int, ...] = ()  # buckets whose results a reservation has brought
    has_earlier: bool = False  # a copy of the gradients to which its local passes have added


class RankWeight(NamedTuple):
    """Says how much one rank's pass counts."""

    weight: float
    total: float | None  # the sum of the weights, if it is known beforehand
    absent: bool = False  # it shadows a pass that it did not make
    batch: str = ""  # the loader's name for the whole batch


def rank_weight(owner: TrainingGroup, absent: bool = False) -> RankWeight:
    weight = owner.weight
    if owner.is_joined:  # the total is unknown, as some ranks may have finished
        return RankWeight(weight.own, None, absent)
    return RankWeight(weight.own, weight.total, absent, weight.batch)


class Decision(NamedTuple):
    """Tells one rank how to reduce one optimizer's gradients."""

    layout: Layout
    share: float
    stale: frozenset[int] | None  # None: all
    # How much of the earlier passes' gradient this rank takes off first; see `decide`.
    correction: float = 0.0
    layouts_differ: bool = False  # between the ranks


def shares(
    rank_weights: Sequence[RankWeight],
    ranks: Sequence[int],
    explain: Callable[[], str] = str,
) -> list[float]:
    """Returns each rank's share, or raises if the ranks' batches or weights do not fit.

    If the batches differ, all ranks call `explain`.
    """
    weights = [0.0 if each.absent else each.weight for each in rank_weights]
    present = [each for each in rank_weights if not each.absent]
    batches = {r: w.batch for r, w in zip(ranks, rank_weights, strict=True) if not w.absent}
    if len(set(batches.values())) > 1:
        sides = {rank: batch or "no batch of a loader" for rank, batch in batches.items()}
        advice = explain() or DIFFERENT_BATCHES
        raise disagreement("the ranks train on different batches", sides, advice)
    total = sum(weights)
    if any(math.isnan(each.total or 0) for each in rank_weights):  # a collate_fn dropped samples
        present = [each._replace(total=None) for each in present]
    for expected in dict.fromkeys(each.total for each in present if each.total is not None):
        if not math.isclose(expected, total, rel_tol=1e-9):
            raise _weights_differ(rank_weights, ranks)
        total = expected  # the very number with which early buckets were weighted
    return [
        0.0 if each.absent else share_of(weight, total, len(present))
        for each, weight in zip(rank_weights, weights, strict=True)
    ]


def _weights_differ(rank_weights: Sequence[RankWeight], ranks: Sequence[int]) -> MismatchError:
    sides = {
        rank: "made no backward pass" if each.absent else f"weight {each.weight:g} of {each.total}"
        for rank, each in zip(ranks, rank_weights, strict=True)
    }
    absent = [rank for rank, each in zip(ranks, rank_weights, strict=True) if each.absent]
    remedy = SKIPPED_PASS if absent else DIFFERENT_BATCHES
    message = f"the ranks' weights for this pass do not add up:\n{list_sides(sides)}\n{remedy}"
    return MismatchError(message, absent)


def decide(
    grad_states: Sequence[GradState], pass_shares: Sequence[float], ranks: Sequence[int], me: int
) -> Decision:
    if len({each.fingerprint for each in grad_states}) > 1:
        sides = {
            rank: f"{len(each.layout)} parameters, fingerprint {each.fingerprint:x}"
            for rank, each in zip(ranks, grad_states, strict=True)
        }
        raise disagreement(
            "the parameters' number, layers, devices, sizes or dtypes differ between ranks", sides
        )
    size = len(grad_states)
    final = [
        1 / size if h.local else share for h, share in zip(grad_states, pass_shares, strict=True)
    ]
    layouts = {each.layout for each, share in zip(grad_states, final, strict=True) if share}
    layout = tuple(map(common_storage, zip(*layouts, strict=True)))
    layouts_differ = any(each.layout != layout for each in grad_states)

    # If only some ranks made passes under no_sync(), the shares need not add up to 1. The earlier
    # passes' gradient would then count too much or too little, and those that have kept a copy of
    # it make up for that.
    keepers = [each.local and each.has_earlier for each in grad_states]
    excess = math.fsum(final) - 1
    if any(each.local for each in grad_states) and abs(excess) > 1e-12:
        correction = excess * size / sum(keepers) if keepers[me] else 0.0
        return Decision(layout, final[me], None, correction, layouts_differ)
    stale = frozenset(bucket for each in grad_states for bucket in each.stale)
    # A rank whose pass has failed may have given up a reservation that the others still hold.
    reserved = [set(each.reserved) for each in grad_states]
    stale |= set.union(*reserved) - set.intersection(*reserved)
    return Decision(layout, final[me], stale, layouts_differ=layouts_differ)


def common_storage(storages: tuple[Storage, ...]) -> Storage:
    present = set(storages) - {None}
    return CONTIGUOUS if len(present) > 1 else next(iter(present), None)
