"""Keeps batches that were stored without a trace from training at the wrong weights.

Copies that a plain loop stores have no marks, and under torch.compile no batch has. A pass on one
looks like a pass on the script's own data. Both are weighted as a batch with even shares is, by the
loss's own counts. Once a loader has had uneven shares, the ranks also compare such passes' sizes.

A dpl.Mean has no graph to read. It goes by the sizes of the batches that have vanished unused.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.builders import values_if_all_give_one
from dpl.comm.engine.operation import Header
from dpl.comm.warn import refuse
from dpl.train.graphs import Root
from dpl.train.group import Weight
from dpl.train.loader import advice
from dpl.train.loader.iteration import Batch, Iteration
from dpl.train.loader.shares import Share
from dpl.train.losses import loss_terms
from dpl.train.losses.loss_terms import Head
from dpl.train.weighting.backward_call import BackwardCall

_HEADER = Header("stored", "compare passes")
_VIEWS = 4  # that may lie between a batch's rows and the flat tensor that a loss takes


class _Pass(NamedTuple):
    sizes: tuple[int, ...]  # of the tensors that the loss reduces
    is_in_doubt: bool  # it may be filler, or its size or its count cannot be told


class UnknownBatch:
    """Stands in for the `Batch` of a pass outside the loops, where no marks show one."""

    is_known, even, unsure, rows = False, True, True, 0

    def __init__(self, ranks: int) -> None:
        self.share, self.weight = Share(1, ranks, 0, 0), Weight(1, ranks)
        self.sizes: set[int] = set()  # of the even shares of the loaders' batches
        self.had_local_pass = False
        self.failed_openings: dict[bool, Any] = {}

    def rows_in(self, head: Head) -> float:
        """Returns the number of samples that the loss is over, as far as its graph shows that."""
        sizes = sorted(self.sizes, reverse=True)
        of_loader = (rows for rows in sizes if loss_terms.spans_share(head, rows, 0))
        one_by_one = filter(head.is_by_sample, sorted(head.divisors, reverse=True))
        return next(chain(of_loader, one_by_one, sizes))


class StoredBatchCheck:
    def __init__(self, group: world.Group | None) -> None:
        self._group = group
        self.forget()

    def forget(self) -> None:
        """Called once the script has set the weights of what it does outside the loops."""
        # From the first batch that a loader has yielded for training.
        self.unknown_batch: UnknownBatch | None = None
        self._site = ""  # of a loader with uneven shares
        self._filler_rows = 0  # the rows of a filler share, or 0 if no batch has had filler
        self._needs_count = False  # a loader for training has a weight_fn
        self._passes: set[_Pass] = set()
        # The line of each loop whose batches have vanished, by their rows. None: uneven shares.
        self._vanished: dict[float | None, str] = {}

    def note(self, batch: Batch) -> None:
        share, ranks = batch.share, batch.iteration.member[1]
        if batch.iteration.weighs and batch.for_training:
            self.unknown_batch = self.unknown_batch or UnknownBatch(ranks)
            self.unknown_batch.sizes.add(max(share.total // ranks, 1))
            self._needs_count |= batch.iteration.owner.has_weight_fn
        if batch.iteration.weighs and not batch.even:
            self._site = batch.iteration.site
            if not share.fills(ranks):
                self._filler_rows = share.multiple_of

    def note_unused(self, iteration: Iteration) -> None:
        """Notes the batches of a loop that has not used any, and so may have stored copies."""
        batches = list(iteration.waiting) if iteration.weighs else []
        lost = [b for b in batches if not (b.followed or (b.marked and b.held))]
        # Equal weights are right for equal batches, unless marks give some of them their rows.
        if len(lost) < len(batches) or not all(b.even and b.is_same_size(lost[0]) for b in lost):
            self._vanished |= {b.weight.own if b.even else None: iteration.site for b in lost}

    def rows_of_copy(self) -> float | None:
        """Returns the rows of each batch that has vanished, or None if none has."""
        if len(self._vanished) > 1 or None in self._vanished:
            site = self._vanished.get(None) or next(iter(self._vanished.values()))
            refuse(advice.stored_result(site), world.rank(self._group) == 0)
            self._vanished.clear()  # it was only a warning
        return next(iter(self._vanished), None)

    def note_pass(self, call: BackwardCall) -> None:
        """For a pass that has reached the model, and is on no batch that dpl knows of."""
        if not self._site:
            return
        edges = reduced_by(call.roots)
        sizes = tuple(math.prod(_torch.output_shape(*edge)) for edge in edges)
        is_hidden = not edges and _torch.may_be_compiling()
        is_hidden |= self._needs_count and not loss_terms.read_head(*call.losses).means
        self._passes.add(_Pass(sizes, is_hidden or any(map(self._is_filler_sized, edges))))

    def _is_filler_sized(self, edge: tuple[Any, int]) -> bool:
        for _ in range(_VIEWS if self._filler_rows else 0):
            if _torch.output_shape(*edge)[:1] == [self._filler_rows]:
                return True
            if len(following := edge[0].next_functions) != 1 or _is_leaf(following[0][0]):
                break
            edge = following[0]
        return False

    def compare(self, joined: bool) -> None:
        """Called by step(). It is a round of its own if the other ranks have such passes too."""
        if self.unknown_batch:
            self.unknown_batch.had_local_pass = False
        if not self._passes:
            return
        passes, self._passes = tuple(sorted(self._passes)), set()
        scheduler = world.scheduler_of(self._group)
        found = [] if joined else values_if_all_give_one(scheduler, _HEADER, passes)
        if found and (len(found) > 1 or any(each.is_in_doubt for each in passes)):
            site = self._site
            self.forget()
            refuse(advice.stored(site), world.rank(self._group) == 0)


def reduced_by(roots: Sequence[Root]) -> list[tuple[Any, int]]:
    """Lists the graph's last results that are no scalars, as nodes with their outputs' numbers."""
    edges: list[Any] = [(r.grad_fn, r.output_nr) if isinstance(r, Tensor) else r[:2] for r in roots]
    found, seen = [], set(edges)
    for edge in edges:
        if _is_leaf(edge[0]):
            continue
        if _torch.output_shape(*edge):
            found.append(edge)
        else:
            following = [each for each in edge[0].next_functions if each not in seen]
            seen.update(following)
            edges += following
    return found


def _is_leaf(node: Any) -> bool:
    return node is None or not node.next_functions
