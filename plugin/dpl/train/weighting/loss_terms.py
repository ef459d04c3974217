"""Reads from autograd's graph what the terms of a scalar loss are means or sums over.

The *head* of a loss is the part of its graph that only stacks terms, adds them and scales them.
Nothing here reads a tensor's value, so nothing waits for a GPU.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.train.graphs import inputs_of, kind_of
from dpl.train.weighting import kinds, sources

_NONE, _MEAN, _SUM = 0, 1, 2  # torch's numbers for `reduction`
_MOST_NODES = 1024  # in a head
_NEAR_NODES = 64  # between a term and the model's output
_LOSS_SCALE = "dpl: loss scale"


class MeanTerm(NamedTuple):
    """A term that is a mean over `denominator` things."""

    node: Any
    denominator: Tensor | int
    divides: bool = False  # the node is the script's own division by the count


class Head(NamedTuple):
    means: list[MeanTerm]
    sums: list[Any]  # the nodes that add up torch's losses over the samples, if nothing scales them
    others: list[Any]  # the nodes of the terms of which the graph does not say what they are over
    divisors: set[float]  # the Python numbers by which the head divides
    scalings: list[Any]  # the nodes that multiply or divide a term, other than for a GradScaler
    stacks: bool  # some terms are put into a vector

    @property
    def terms(self) -> list[Any]:
        return [*(mean.node for mean in self.means), *self.sums, *self.others]

    def loops_over_share(self, rows: float) -> bool:
        """Says whether each mean is over one sample, which the script has picked from the share."""
        is_collected = self.stacks or 1 in self.divisors or (rows > 1 and len(self.means) > 1)
        found = (sources.entry_of(mean.node) for mean in self.means) if is_collected else ()
        entries = [each for each in found if each and each.shape[0] == rows]
        if not entries or len(entries) < len(self.means):
            return False
        # If an entry has that many rows too, it may be the last of as many layers of an RNN.
        takes_all = len({each.place for each in entries}) == rows
        return takes_all or all(each.shape[1:2] != [rows] for each in entries)

    def is_by_sample(self, rows: float) -> bool:
        """Says whether the loss has terms for each sample, whatever each of those is over."""
        if self.loops_over_share(rows):
            return True
        if not (rows and rows in self.divisors and len(self.means) % rows == 0):
            return False
        return rows == 1 or not any(_spans(mean.node, rows) for mean in self.means)

    def means_inside_others(self) -> Iterator[MeanTerm]:
        """Yields the means of which the other terms are functions, such as roots or products."""
        nodes = list(self.others)
        for node in islice(nodes, _NEAR_NODES):
            for source, number in node.next_functions:
                if source is None or _torch.output_shape(source, number):
                    continue
                if (mean := _as_mean(source, inputs_of(source))) is None:
                    nodes.append(source)
                else:
                    yield mean

    def factors(self) -> tuple[float, ...] | None:
        """Returns the numbers that scale the terms, or None if one of them is a tensor."""
        found = list(map(_constant_of, self.scalings))
        return tuple(map(float, found)) if all(map(_is_number, found)) else None

    def whole_factor(self) -> float:
        """Multiplies all that scales the terms, which waits for a GPU. 0 if some is no number."""
        product = 1.0
        for node in self.scalings:
            value = _constant_of(node)
            number = 0.0 if value is None or torch.as_tensor(value).numel() != 1 else float(value)
            product *= 1 / number if number and kind_of(node) == "Div" else number
        return product if math.isfinite(product) else 0.0


def read_head(*losses: Tensor) -> Head:
    """Several losses are read as their sum."""
    means: list[MeanTerm] = []
    sums: list[Any] = []
    scalings: list[Any] = []
    divisors: set[float] = set()
    others: list[Any] = []
    joining: set[Any] = set()
    found: list[tuple[Any, bool]] = list(dict.fromkeys((loss.grad_fn, False) for loss in losses))
    seen = {node for node, _ in found}
    for node, is_scaled in found:
        kind, inputs = kind_of(node), inputs_of(node)
        below = []
        if kind in kinds.JOINING_TERMS and node not in joining:
            joining |= _vectors_of_terms(node)
        if (mean := _as_mean(node, inputs)) is not None:
            means.append(mean)
        elif not is_scaled and _is_summed_loss(node):
            sums.append(node)
        elif (kind in kinds.LINEAR or _guards_one_mean(node)) and len(found) < _MOST_NODES:
            below = [(each, is_scaled) for each in inputs]
        elif kind in kinds.JOINING_TERMS and node in joining and len(found) < _MOST_NODES:
            number = _input_size(node)
            is_of_terms = number > 1 or kind_of(inputs[0]) in kinds.COLLECTING_TERMS
            divides = kind == "Mean" and is_of_terms
            may_scale = divides or kind in ("CopySlices", "Dot")
            below = [(each, is_scaled or may_scale) for each in inputs]
            divisors |= {float(number)} if divides else set()
        elif _is_scaling(node, inputs):
            # A constant may be one over this rank's samples, which would make a sum a mean.
            is_scripts = _LOSS_SCALE not in node.metadata
            below = [(inputs[0], is_scaled or is_scripts)]
            scalings += [node] if is_scripts else []
            if kind == "Div" and _is_number(divisor := _kept(node, "other")):
                # Frameworks divide any loss by their accumulation of 1. Python's sum() of a single
                # sample's term differs from that: it adds the term to 0.
                is_sum = kind_of(inputs[0]) in kinds.ADDING and len(inputs_of(inputs[0])) == 1
                divisors |= {float(divisor)} if divisor != 1 or is_sum else set()
        else:
            others.append(node)
        found += [pair for pair in dict.fromkeys(below) if pair[0] not in seen]
        seen.update(each for each, _ in below)
    stacks = not kinds.COLLECTING_TERMS.isdisjoint(map(kind_of, joining))
    return Head(means, sums, others, divisors, scalings, stacks)


def note_loss_scale(scaled: Tensor) -> None:
    """A GradScaler's factor is undone before the update, so a sum that it scales is still one."""
    if scaled.grad_fn is not None:
        scaled.grad_fn.metadata[_LOSS_SCALE] = True  # type: ignore[index]


def leaves_out(mean: MeanTerm, rows: float) -> Tensor | bool:
    """Says whether the term is over all the share's rows, yet does not count them alike."""
    count = mean.denominator
    if not _spans(mean.node, rows):
        return False
    if not isinstance(count, Tensor):
        return count % rows != 0
    if mean.divides:  # what it adds up may have several elements for each that it counts
        summed = next(_terms(inputs_of(mean.node)[0]))
        return (count == 0) | (_input_size(summed) % count.double().clamp(min=1) != 0)
    shape = _input_shape(mean.node)
    return count != math.prod(shape) // shape[min(1, len(shape) - 1)]  # the number of labels


def spans_share(head: Head, rows: float, filler_rows: int) -> bool:
    """Says whether the loss is over the whole share, rather than a part that the script has cut."""
    held = rows or filler_rows
    return not head.is_by_sample(rows) and any(_spans(mean.node, held) for mean in head.means)


def _spans(term: Any, rows: float) -> bool:
    """Looks for a tensor with a row for each sample, on the way from the term to the model."""
    nodes = inputs_of(term)
    for node in islice(nodes, _NEAR_NODES):
        if sources.is_parameter_or_transpose(node):
            continue
        shape = _torch.output_shape(node, 0)
        if rows in shape[: min(max(len(shape) - 1, 1), 2)]:  # the batch may come after time
            return True
        if kind_of(node) not in kinds.PICKING and shape[:1] != [1]:
            nodes += inputs_of(node)
    return False


def _kept(node: Any, name: str) -> Any:
    """Reads a count, and keeps it: dpl.average may ask after backward has freed the graph."""
    if (value := _torch.saved(node, name)) is not None:
        node.metadata[name] = value
        return value
    return node.metadata.get(name)


def _input_shape(node: Any) -> Sequence[int]:
    source, output = next(edge for edge in node.next_functions if edge[0] is not None)
    return _torch.output_shape(source, output)


def _input_size(node: Any) -> int:
    return math.prod(_input_shape(node))


def _as_mean(node: Any, inputs: list[Any]) -> MeanTerm | None:
    kind = kind_of(node)
    if kind in kinds.LOSSES and _torch.saved(node, "reduction") == _MEAN:
        if kind in kinds.LOSSES_BY_TOTAL_WEIGHT:  # which covers ignore_index and class weights
            count = _kept(node, "total_weight")
            return None if count is None else MeanTerm(node, count)
        return MeanTerm(node, _input_size(node))
    if kind == "Mean" and sources.is_over_selection(node):
        return MeanTerm(node, _input_size(node))
    if kind != "Div" or not _is_scaling(node, inputs):
        return None
    if _is_number(count := _kept(node, "other")):
        # A Python number is known as a count only where it divides a sum over a selection.
        summed = _terms(inputs[0], through=("Mul",))
        is_count = all(_is_sum(each) and sources.is_over_selection(each) for each in summed)
        return MeanTerm(node, int(count), divides=True) if is_count and count % 1 == 0 else None
    if count is not None and count.numel() == 1 and all(map(_is_sum, _terms(inputs[0]))):
        return MeanTerm(node, count.detach().reshape(()), divides=True)
    return None


def _terms(node: Any, through: tuple[str, ...] = ("Mul", "Div")) -> Iterator[Any]:
    nodes = [node]
    for each in nodes:
        kind, inputs = kind_of(each), inputs_of(each)
        is_linear = kind in kinds.LINEAR or (kind in through and _is_scaling(each, inputs))
        if is_linear and len(nodes) < _MOST_NODES:
            nodes += inputs
        else:
            yield each


def _is_sum(node: Any) -> bool:
    return kind_of(node) in ("Sum", "Nansum") or _is_summed_loss(node)


def _is_summed_loss(node: Any) -> bool:
    """Unlike any other sum, that of a loss's results is known to be over the samples."""
    if kind_of(node) != "Sum":
        return kind_of(node) in kinds.LOSSES and _torch.saved(node, "reduction") == _SUM
    source = inputs_of(node)[0]
    if kind_of(source) in ("View", "Where"):  # as inside nll_loss and ctc_loss
        source = inputs_of(source)[0]
    if kind_of(source) in kinds.LOSSES:
        return bool(_torch.saved(source, "reduction") == _NONE)
    return kind_of(source).endswith("CtcLoss")


def _guards_one_mean(node: Any) -> bool:
    """Around several terms, a guard would also drop those that are over something on this rank."""
    inputs = inputs_of(node) if kind_of(node) in kinds.GUARDS else []
    return len(inputs) == 1 and _as_mean(inputs[0], inputs_of(inputs[0])) is not None


def _vectors_of_terms(node: Any) -> set[Any]:
    """If the node's inputs are made of scalar terms, returns it and the nodes that arrange those.

    The results for a single sample may have one element too, but they were never a scalar.
    """
    nodes, seen = [node], {node}
    for each in nodes:
        for source, number in each.next_functions:
            if source is None or source in seen or not _torch.output_shape(source, number):
                continue
            is_arranging = kind_of(source) in kinds.ARRANGING_TERMS
            if not (is_arranging or _is_scaling(source, inputs_of(source))):
                return set()
            nodes.append(source)
            seen.add(source)
    return seen


def _is_scaling(node: Any, inputs: list[Any]) -> bool:
    """Says whether the node multiplies or divides one term by something that has no gradient."""
    kind = kind_of(node)
    is_product = kind == "Mul" or (kind == "Div" and node.next_functions[0][0])
    return bool(is_product) and len(inputs) == 1


def _constant_of(scaling: Any) -> Any:
    return _torch.saved(scaling, "other" if scaling.next_functions[0][0] else "self")


def _is_number(value: Any) -> bool:
    """Autograd saves a Python number as a tensor, which still gives way in type promotion."""
    if not isinstance(value, Tensor):
        return isinstance(value, int | float)
    if value.dtype not in (torch.int64, torch.float64):
        return False
    narrow = torch.float16 if value.is_floating_point() else torch.int8
    return torch.result_type(value, torch.empty((), dtype=narrow, device="cpu")) == narrow
