"""Reads from autograd's graph what the terms of a scalar loss are means or sums over.

The *head* of a loss is the part of its graph that only stacks terms, adds them and scales them.
terms.py reads each single term.
"""

import math
from collections.abc import Callable, Iterator
from itertools import filterfalse, islice
from typing import Any, NamedTuple

from torch import Tensor

from dpl import _torch
from dpl.train.graphs import behind_hooks, edges_of, inputs_of, kind_of
from dpl.train.losses import kinds, sources, terms
from dpl.train.losses.terms import MeanTerm

_LOSS_SCALE = "dpl: loss scale"


class Head(NamedTuple):
    means: list[MeanTerm]
    sums: list[Any]  # the nodes that add up torch's losses over the samples, if nothing scales them
    others: list[Any]  # the nodes of the terms of which the graph does not say what they are over
    above: dict[Any, tuple[Any, ...]]  # for each node, those that scale it on its way to the loss
    divisors: set[float]  # the Python numbers by which the head divides
    scalings: list[Any]  # the nodes that multiply or divide a term, other than for a GradScaler
    collects: bool  # terms are put into a vector, or scaled and added up as by Python's sum()

    @property
    def terms(self) -> list[Any]:
        return [*(mean.node for mean in self.means), *self.sums, *self.others]

    def has_one_count(self) -> Tensor | bool:
        """Says whether all terms are means over as many things."""
        is_common: Tensor | bool = not (self.others or self.sums)
        for mean in self.means[1:]:
            is_common = is_common & (mean.denominator == self.means[0].denominator)
        return is_common

    def loops_over_share(self, rows: float) -> bool:
        """Says whether each mean is over one sample, which the script has picked from the share."""
        is_collected = self.collects or (rows > 1 and len(self.means) > 1)
        nodes = {mean.node for mean in self.means} if is_collected else set()
        return bool(nodes) and sources.terms_of_samples(nodes, rows) == nodes

    def is_by_sample(self, rows: float) -> bool:
        """Says whether the loss has terms for each sample, whatever each of those is over."""
        if self.loops_over_share(rows):
            return True
        if not (rows and rows in self.divisors and len(self.means) % rows == 0):
            return False
        return rows == 1 or not any(terms.spans(mean.node, rows) for mean in self.means)

    def scalars_inside_others(self) -> Iterator[Any]:
        """Yields the scalars of which the other terms are functions, such as roots or products.

        It goes no further than a mean.
        """
        return _scalars_inside(self.others, lambda node: terms.as_mean(node) is not None)

    def sums_inside_others(self) -> Iterator[Any]:
        """Yields the summed losses inside the other terms, unless something scales them."""
        unscaled = [node for node in self.others if not self.above[node]]
        inside = _scalars_inside(unscaled, lambda node: kind_of(node) in kinds.MULTIPLYING)
        return filter(terms.is_summed_loss, inside)

    def factors(self) -> tuple[float, ...] | None:
        """Returns the numbers that scale the terms, or None if one of them is a tensor."""
        found = list(map(terms.constant_of, self.scalings))
        return tuple(map(float, found)) if all(map(terms.is_number, found)) else None


def read_head(*losses: Tensor, rows: float = 0) -> Head:
    """Several losses are read as their sum. `rows` are those of the pass, if they are known."""
    roots = (behind_hooks((loss.grad_fn, loss.output_nr))[0] for loss in losses)
    above: dict[Any, tuple[Any, ...]] = dict.fromkeys(roots, ())
    head = Head([], [], [], above, set(), [], collects=False)
    joining: set[Any] = set()
    nodes = list(above)  # which grows during the loop
    for node in nodes:
        kind, inputs, has_room = kind_of(node), inputs_of(node), len(nodes) < terms.MOST_NODES
        below, scales = [], False
        if kind in kinds.JOINING_TERMS and node not in joining:
            joining |= terms.vectors_of_terms(node)
        if (mean := terms.as_mean(node, rows)) is not None:
            head.means.append(mean.under(above[node]))
        elif not above[node] and terms.is_summed_loss(node):
            head.sums.append(node)
        elif has_room and (kind in kinds.LINEAR or _guards_one_mean(node)):
            below = inputs
        elif has_room and kind in kinds.JOINING_TERMS and node in joining:
            below, scales = inputs, kind in ("CopySlices", "Dot")
            number = terms.input_size(node)
            if kind == "Mean" and (number > 1 or kind_of(inputs[0]) in kinds.COLLECTING_TERMS):
                scales = True
                head.divisors.add(float(number))
        elif terms.is_scaling(node):
            # A constant may be one over this rank's samples, which would make a sum a mean.
            below, scales = inputs, _LOSS_SCALE not in node.metadata
            if scales:
                head.scalings.append(node)
            divisor = terms.divisor_of(node)
            # Frameworks divide any loss by their accumulation of 1. Python's sum() of a single
            # sample's term differs from that: it adds the term to 0.
            if isinstance(divisor, float) and (divisor != 1 or _adds_a_number(inputs[0])):
                head.divisors.add(divisor)
        else:
            head.others.append(node)
        on_the_way = (*above[node], node) if scales else above[node]
        new = {each: on_the_way for each in below if each not in above}
        above |= new
        nodes += new
    stacks = not kinds.COLLECTING_TERMS.isdisjoint(map(kind_of, joining))
    adds_up = bool(head.scalings) and any(map(_adds_a_number, nodes))
    return head._replace(collects=stacks or adds_up)


def _scalars_inside(outer: list[Any], stops_at: Callable[[Any], bool]) -> Iterator[Any]:
    """Yields the scalars behind these nodes, also behind vectors, since terms may be stacked."""
    nodes, seen = list(outer), set(outer)
    for node in islice(filterfalse(stops_at, nodes), terms.NEAR_NODES):
        for source, number in edges_of(node):
            shape = _torch.output_shape(source, number)
            if not shape:
                yield source
            if (len(shape) < 2 or math.prod(shape) == 1) and source not in seen:
                seen.add(source)
                nodes.append(source)


def _adds_a_number(node: Any) -> bool:
    return kind_of(node) in kinds.ADDING and len(inputs_of(node)) == 1


def note_loss_scale(scaled: Tensor) -> None:
    """A GradScaler's factor is undone before the update, so a sum that it scales is still one."""
    if scaled.grad_fn is not None:
        scaled.grad_fn.metadata[_LOSS_SCALE] = True  # type: ignore[index]


def spans_share(head: Head, rows: float, filler_rows: int) -> bool:
    """Says whether the loss is over the whole share, rather than a part that the script has cut."""
    held = rows or filler_rows
    return not head.is_by_sample(rows) and any(terms.spans(mean.node, held) for mean in head.means)


def _guards_one_mean(node: Any) -> bool:
    """Around several terms, a guard would also drop those that are over something on this rank."""
    inputs = inputs_of(node) if kind_of(node) in kinds.GUARDS else []
    return len(inputs) == 1 and terms.as_mean(inputs[0]) is not None
