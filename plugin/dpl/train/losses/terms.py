"""Reads one term of a loss from autograd's graph: whether it is a mean, and over how many things.

Nothing here reads a tensor's value, so nothing waits for a GPU.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.train.graphs import edges_of, first_edge, inputs_of, kind_of
from dpl.train.losses import kinds, sources

MOST_NODES = 1024  # in the head of a loss
NEAR_NODES = 64  # between a term and the model's output
_NONE, _MEAN, _SUM = 0, 1, 2  # torch's numbers for `reduction`


class MeanTerm(NamedTuple):
    """A term that is a mean over `denominator` things."""

    node: Any
    denominator: Tensor | int
    divides: bool = False  # the node is the script's own division by the count
    scalings: tuple[Any, ...] = ()  # the nodes above it whose constants are not in `weight`
    further_divisors: tuple[Tensor | float, ...] = ()  # of its elements, besides `denominator`

    @property
    def weight(self) -> Tensor | float:
        """The product of all its divisors, since any one of them may be the count of samples."""
        if not self.further_divisors:
            return self.denominator
        return _product((self.denominator, *self.further_divisors))

    @property
    def further_product(self) -> Tensor | float:
        return _product(self.further_divisors)

    def under(self, scalings: tuple[Any, ...]) -> "MeanTerm":
        """Adds what the head does to the term."""
        after = [each for each in scalings if self.divides and kind_of(each) == "Div"]
        before = _divisors_inside(self.node) if kind_of(self.node) not in kinds.LOSSES else ()
        further = tuple(each for each in (*map(divisor_of, after), *before) if each is not None)
        rest = tuple(each for each in scalings if each not in after and is_scaling(each))
        return self._replace(scalings=rest, further_divisors=further)


def product_of(scalings: Iterable[Any]) -> float:
    """Multiplies out their constants, which waits for a GPU. It is 0 if one is no number."""
    product = 1.0
    for node in scalings:
        value = constant_of(node)
        number = 0.0 if value is None or torch.as_tensor(value).numel() != 1 else float(value)
        product *= 1 / number if number and kind_of(node) == "Div" else number
    return product if math.isfinite(product) else 0.0


def _product(numbers: Iterable[Tensor | float]) -> Tensor | float:
    return math.prod(each.double() if isinstance(each, Tensor) else each for each in numbers)


def as_mean(node: Any, rows: float = 0) -> MeanTerm | None:
    """`rows` are those of the pass, or 0 if they are unknown."""
    kind = kind_of(node)
    if kind in kinds.LOSSES and _torch.saved(node, "reduction") == _MEAN:
        if kind in kinds.LOSSES_BY_TOTAL_WEIGHT:  # which covers ignore_index and class weights
            count = _kept(node, "total_weight")
            return None if count is None else MeanTerm(node, count)
        return MeanTerm(node, input_size(node))
    if kind == "Mean" and (sources.selection_of(node) or sources.joins_selections(node)):
        return MeanTerm(node, input_size(node))
    if (count := divisor_of(node)) is None:
        return None
    (numerator,) = inputs_of(node)
    if isinstance(count, Tensor):
        return MeanTerm(node, count, divides=True) if _adds_up_samples(numerator, rows) else None
    # A Python number is known as a count only where it divides a sum over a selection.
    is_count = all(is_sum(each) and sources.selection_of(each) for each in _summands(numerator))
    return MeanTerm(node, int(count), divides=True) if is_count and count % 1 == 0 else None


def hides_count(node: Any, rows: float) -> bool:
    """Says whether the node would be a mean over the share, if its count could be read."""
    if kind_of(node) in kinds.LOSSES_BY_TOTAL_WEIGHT:
        is_mean = _torch.saved(node, "reduction") == _MEAN
        return is_mean and _kept(node, "total_weight") is None and spans(node, rows)
    if kind_of(node) != "Div" or not is_scaling(node) or _kept(node, "other") is not None:
        return False
    return _adds_up_samples(inputs_of(node)[0], rows) and spans(node, rows)


def summed_size(division: Any) -> int:
    """Returns the number of elements in the first sum that the node divides."""
    return input_size(next(filter(is_sum, _summands(division))))


def divisor_of(node: Any) -> Tensor | float | None:
    """Returns None unless the node divides by a Python number, or by a constant of one element."""
    divisor = _kept(node, "other") if kind_of(node) == "Div" and is_scaling(node) else None
    if is_number(divisor):
        return float(divisor)  # type: ignore[arg-type]
    return divisor.detach().reshape(()) if divisor is not None and divisor.numel() == 1 else None


def _divisors_inside(term: Any) -> Iterator[Tensor | float | None]:
    """Yields what a term's elements are divided by already, as the rows in `errors.mean(0)`."""
    node, number = first_edge(term)
    for _ in range(NEAR_NODES):
        kind, shape, edges = kind_of(node), _torch.output_shape(node, number), edges_of(node)
        if kind == "Mean":
            yield input_size(node) / max(math.prod(shape), 1)
        elif is_scaling(node):
            # A vector has a divisor for each sample, even where the pass has only one.
            if not getattr(constant_of(node), "ndim", 0):
                if kind == "Mul":  # which may undo the divisions before it
                    return
                yield divisor_of(node)
        elif kind in kinds.ADDING:
            # Scalars may be the samples' own terms, each with a divisor of its own.
            edges = [edge for edge in edges if shape and _torch.output_shape(*edge) == shape]
        elif kind not in kinds.KEEPING_DIVISORS:
            return
        if not edges:
            return
        node, number = edges[0]


def _summands(node: Any) -> Iterator[Any]:
    """Yields what the node adds up. A division comes too, before what it divides."""
    nodes = [node]
    for each in nodes:
        kind = kind_of(each)
        is_linear = kind in kinds.LINEAR or kind in kinds.RESHAPING or is_scaling(each)
        if is_passed := is_linear and len(nodes) < MOST_NODES:
            nodes += inputs_of(each)
        if kind == "Div" or not is_passed:
            yield each


def _adds_up_samples(numerator: Any, rows: float) -> bool:
    """Says whether the numerator is a sum over the samples or over their elements.

    The tasks' losses are each a mean over the whole share, so their sum is no such numerator.
    """
    parts = list(_summands(numerator))
    if not all(is_sum(each) or is_scaling(each) for each in parts):
        return False
    sums = (node for node in parts if kind_of(node) in kinds.SUMMING)
    joining = {each for node in sums for each in vectors_of_terms(node)}
    if kinds.COLLECTING_TERMS.isdisjoint(map(kind_of, joining)):
        joining = set()  # as in `(loss * count).sum() / count`, which gives a loss a count
    joined = [term for each in joining for term in inputs_of(each) if term not in joining]
    means = [term for term in joined if not all(map(is_sum, _summands(term)))]
    means += [inputs_of(each)[0] for each in parts if isinstance(divisor_of(each), Tensor)]
    if not means or any(map(sources.entry_of, means)):
        return True
    is_only_sample = rows == len(means) == 1 and kind_of(numerator) != "Div"
    return is_only_sample or (rows > 0 and not all(spans(each, rows) for each in means))


def is_sum(node: Any) -> bool:
    return kind_of(node) in kinds.SUMMING or is_summed_loss(node)


def is_summed_loss(node: Any) -> bool:
    """Unlike any other sum, that of a loss's results is known to be over the samples."""
    if kind_of(node) != "Sum":
        return kind_of(node) in kinds.LOSSES and _torch.saved(node, "reduction") == _SUM
    source = inputs_of(node)[0]
    if kind_of(source) in ("View", "Where"):  # as inside nll_loss and ctc_loss
        source = inputs_of(source)[0]
    if kind_of(source) in kinds.LOSSES:
        return bool(_torch.saved(source, "reduction") == _NONE)
    return kind_of(source).endswith("CtcLoss")


def leaves_out(mean: MeanTerm, rows: float) -> Tensor | bool:
    """Says whether the term is over all the share's rows, yet does not count them alike."""
    count = mean.denominator
    if not spans(mean.node, rows):
        return False
    if not isinstance(count, Tensor):
        # The number of elements hides a selection if the width of a row is a multiple of `rows`.
        selection = sources.selection_of(mean.node)
        if selection and _input_shape(selection)[0] % rows == 0:
            count = math.prod(_torch.output_shape(selection, 0)[:1])
        return count % rows != 0
    if mean.divides:  # what it adds up may have several elements for each that it counts
        return (count == 0) | (summed_size(mean.node) % count.double().clamp(min=1) != 0)
    shape = _input_shape(mean.node)
    return count != math.prod(shape) // shape[min(1, len(shape) - 1)]  # the number of labels


def spans(term: Any, rows: float) -> bool:
    """Looks for a tensor with a row for each sample, on the way from the term to the model."""
    nodes = inputs_of(term)
    for node in islice(nodes, NEAR_NODES):
        if sources.is_parameter_or_transpose(node):
            continue
        shape = _torch.output_shape(node, 0)
        if rows in shape[: min(max(len(shape) - 1, 1), 2)]:  # the batch may come after time
            return True
        splits_rows = kind_of(node) in kinds.SPLITTING and _torch.saved(node, "dim") == 0
        if not (kind_of(node) in kinds.PICKING or splits_rows or shape[:1] == [1]):
            nodes += inputs_of(node)
    return False


def vectors_of_terms(node: Any) -> set[Any]:
    """If the node's inputs are made of scalar terms, returns it and the nodes that arrange those.

    The results for a single sample may have one element too, but they were never a scalar.
    """
    nodes, seen = [node], {node}
    for each in nodes:
        for source, number in edges_of(each):
            if source in seen or not _torch.output_shape(source, number):
                continue
            if not (kind_of(source) in kinds.ARRANGING_TERMS or is_scaling(source)):
                return set()
            nodes.append(source)
            seen.add(source)
    return seen


def is_scaling(node: Any) -> bool:
    """Says whether the node multiplies or divides one term by something that has no gradient."""
    kind = kind_of(node)
    is_product = kind == "Mul" or (kind == "Div" and node.next_functions[0][0])
    return bool(is_product) and len(inputs_of(node)) == 1


def constant_of(scaling: Any) -> Any:
    return _kept(scaling, "other" if scaling.next_functions[0][0] else "self")


def has_factor(mean: MeanTerm, number: float) -> bool:
    """Says whether the term is multiplied by this Python number, before its division or after."""
    scalings, (node,) = list(mean.scalings), inputs_of(mean.node)
    while is_scaling(node):
        scalings.append(node)
        (node,) = inputs_of(node)
    factors = (constant_of(each) for each in scalings if kind_of(each) == "Mul")
    return any(is_number(each) and float(each) == number for each in factors)


def is_number(value: Any) -> bool:
    """Autograd saves a Python number as a tensor, which still gives way in type promotion."""
    if not isinstance(value, Tensor):
        return isinstance(value, int | float)
    if value.dtype not in (torch.int64, torch.float64):
        return False
    narrow = torch.float16 if value.is_floating_point() else torch.int8
    return torch.result_type(value, torch.empty((), dtype=narrow, device="cpu")) == narrow


def _kept(node: Any, name: str) -> Any:
    """Reads a count, and keeps it: dpl.average may ask after backward has freed the graph."""
    if (value := _torch.saved(node, name)) is not None:
        node.metadata[name] = value
        return value
    return node.metadata.get(name)


def _input_shape(node: Any) -> Sequence[int]:
    return _torch.output_shape(*edges_of(node)[0])


def input_size(node: Any) -> int:
    return math.prod(_input_shape(node))
