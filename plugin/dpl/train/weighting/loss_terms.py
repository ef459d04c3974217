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
    further_divisors: tuple[Tensor | float, ...] = ()  # of that sum, before or after the division

    @property
    def weight(self) -> Tensor | float:
        """The product of all its divisors, since any one of them may be the count of samples."""
        if not self.further_divisors:
            return self.denominator
        numbers = self.denominator, *self.further_divisors
        return math.prod(each.double() if isinstance(each, Tensor) else each for each in numbers)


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
    above: dict[Any, tuple[Tensor | float, ...]] = {}  # what the head divides a node's result by
    for node, is_scaled in found:
        kind, inputs = kind_of(node), inputs_of(node)
        below, divided_by = [], above.get(node, ())
        if kind in kinds.JOINING_TERMS and node not in joining:
            joining |= _vectors_of_terms(node)
        if (mean := _as_mean(node, inputs)) is not None:
            further = (*divided_by, *_divisors_inside(inputs[0])) if mean.divides else ()
            means.append(mean._replace(further_divisors=further))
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
            divisor = _divisor_of(node)
            divided_by += () if divisor is None else (divisor,)
            if isinstance(divisor, float):
                # Frameworks divide any loss by their accumulation of 1. Python's sum() of a single
                # sample's term differs from that: it adds the term to 0.
                is_sum = kind_of(inputs[0]) in kinds.ADDING and len(inputs_of(inputs[0])) == 1
                divisors |= {divisor} if divisor != 1 or is_sum else set()
        else:
            others.append(node)
        found += [pair for pair in dict.fromkeys(below) if pair[0] not in seen]
        seen.update(each for each, _ in below)
        above.update((each, divided_by) for each, _ in below if divided_by)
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
        # The number of elements hides a selection if the width of a row is a multiple of `rows`.
        selection = sources.selection_of(mean.node)
        if selection and _input_shape(selection)[0] % rows == 0:
            count = math.prod(_torch.output_shape(selection, 0)[:1])
        return count % rows != 0
    if mean.divides:  # what it adds up may have several elements for each that it counts
        summed = next(_summands(inputs_of(mean.node)[0], through_divisions=True))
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
    if kind == "Mean" and sources.selection_of(node):
        return MeanTerm(node, _input_size(node))
    if not _is_scaling(node, inputs) or (count := _divisor_of(node)) is None:
        return None
    if isinstance(count, Tensor):
        is_count = all(map(_adds_up_samples, _summands(inputs[0], through_divisions=True)))
        return MeanTerm(node, count, divides=True) if is_count else None
    # A Python number is known as a count only where it divides a sum over a selection.
    is_count = all(_is_sum(each) and sources.selection_of(each) for each in _summands(inputs[0]))
    return MeanTerm(node, int(count), divides=True) if is_count and count % 1 == 0 else None


def _divisor_of(scaling: Any) -> Tensor | float | None:
    """Returns None unless the node divides by a Python number, or by a tensor of one element."""
    divisor = _kept(scaling, "other") if kind_of(scaling) == "Div" else None
    if _is_number(divisor):
        return float(divisor)  # type: ignore[arg-type]
    return divisor.detach().reshape(()) if divisor is not None and divisor.numel() == 1 else None


def _divisors_inside(summed: Any) -> Iterator[Tensor | float]:
    """Yields what a sum has been divided by already, as by the rows in `errors.mean(0).sum()`."""
    node = summed
    for _ in range(_NEAR_NODES):
        kind, inputs = kind_of(node), inputs_of(node)
        size = math.prod(_torch.output_shape(node, 0))
        # Python's sum() of the samples' terms has a single input on a rank with one sample.
        if len(inputs) != 1 or (kind in kinds.ADDING and not _torch.output_shape(node, 0)):
            return
        if kind == "Mean":
            yield _input_size(node) / max(size, 1)
        elif _is_scaling(node, inputs):
            if (divisor := _divisor_of(node)) is not None:
                yield divisor
        elif kind not in kinds.LINEAR | kinds.RESHAPING | {"Sum"}:
            return
        node = inputs[0]


def _summands(node: Any, through_divisions: bool = False) -> Iterator[Any]:
    nodes = [node]
    for each in nodes:
        kind, inputs = kind_of(each), inputs_of(each)
        is_linear = kind in kinds.LINEAR or (kind == "Mul" and _is_scaling(each, inputs))
        if through_divisions and kind == "Div" and _is_scaling(each, inputs):
            # A division by a tensor makes a term of its own, unless it is one sample's.
            is_linear = isinstance(_divisor_of(each), float) or bool(sources.entry_of(inputs[0]))
        if is_linear and len(nodes) < _MOST_NODES:
            nodes += inputs
        else:
            yield each


def _adds_up_samples(node: Any) -> bool:
    """False for a sum of finished terms, such as the tasks' losses, unless each is one sample's."""
    if not _is_sum(node):
        return False
    joining = _vectors_of_terms(node) if kind_of(node) == "Sum" else set()
    terms = (term for each in joining for term in inputs_of(each) if term not in joining)
    return all(sources.entry_of(term) or all(map(_is_sum, _summands(term))) for term in terms)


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
