"""Keeps batches that were stored without a trace from training at equal weights.

Copies that a plain loop stores have no marks, and under torch.compile no batch has. A pass on one
looks like a pass on the script's own data, where equal weights are right if the ranks have equally
much. So once a loader has had uneven shares, the ranks compare the sizes of such passes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.warn import refuse
from dpl.train.graphs import Root
from dpl.train.loader import advice
from dpl.train.loader.iteration import Batch

_VIEWS = 4  # that may lie between a batch's rows and the flat tensor that a loss takes


class _Pass(NamedTuple):
    sizes: tuple[int, ...]  # of the tensors that the loss reduces
    may_be_filler: bool  # or its size cannot be told


class StoredBatchCheck:
    def __init__(self, group: world.Group | None) -> None:
        self._group = group
        self._site = ""  # of a loader with uneven shares, unless set_weight has come since
        self._filler_rows = 0  # if some batch had filler, and no share larger than that
        self._passes: set[_Pass] = set()

    def note(self, batch: Batch) -> None:
        if batch.iteration.weighs and not batch.even:
            self._site, share = batch.iteration.site, batch.share
            if not share.fills(batch.iteration.member[1]):
                self._filler_rows = share.multiple_of

    def forget(self) -> None:
        """The script has set the weights of what it does outside the loops."""
        self._site, self._filler_rows = "", 0
        self._passes.clear()

    def note_pass(self, roots: Sequence[Root]) -> None:
        """For a pass that has reached the model, and is on no batch that dpl knows of."""
        if not self._site:
            return
        edges = reduced_by(roots)
        sizes = tuple(math.prod(_torch.output_shape(*edge)) for edge in edges)
        is_hidden = not edges and _torch.may_be_compiling()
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
        if not self._passes:
            return
        passes, self._passes = tuple(sorted(self._passes)), set()
        operation = Operation(Header("stored", "compare passes"), lambda _, all: list(all), passes)
        operation.on_host = operation.optional = True
        found = None if joined else world.scheduler_of(self._group).run(operation)
        if found and (len(found) > 1 or any(each.may_be_filler for each in passes)):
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
