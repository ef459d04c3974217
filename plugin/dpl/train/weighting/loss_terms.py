"""Reads from autograd's graph what the terms of a scalar loss are means or sums over.

The *head* of a loss is the part of its graph that only adds terms and multiplies them by constants.
Nothing here reads a tensor's value, so nothing waits for a GPU.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch

_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`
_BY_TOTAL_WEIGHT = {"NllLossBackward0", "NllLoss2DBackward0"}
_BY_ELEMENTS = {
    "BinaryCrossEntropyBackward0",
    "BinaryCrossEntropyWithLogitsBackward0",
    "HuberLossBackward0",
    "MseLossBackward0",
    "SmoothL1LossBackward0",
    "SoftMarginLossBackward0",
}
_LOSSES = _BY_TOTAL_WEIGHT | _BY_ELEMENTS
_ADDING = {"AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "RsubBackward1"}
_LINEAR = _ADDING | {"NegBackward0", "ToCopyBackward0", "CloneBackward0"}
_MULTIPLYING, _DIVIDING = {"MulBackward0", "MulBackward1"}, {"DivBackward0", "DivBackward1"}
_MOST_NODES = 1024  # in a head


class MeanTerm(NamedTuple):
    """A term that is a mean over `denominator` things."""

    node: Any
    denominator: Tensor | int
    divides: bool = False  # the node is the script's own division by the count


class Head(NamedTuple):
    means: list[MeanTerm]
    sums: list[Any]  # the nodes of torch's losses with reduction="sum", which nothing scales
    has_others: bool  # terms of which the graph does not say what they are over
    divisors: set[float]  # the Python numbers by which the head divides


def read_head(loss: Tensor) -> Head:
    means: list[MeanTerm] = []
    sums: list[Any] = []
    divisors: set[float] = set()
    has_others = False
    found, seen = [(loss.grad_fn, False)], {loss.grad_fn}
    for node, is_scaled in found:
        kind, inputs = type(node).__name__, _inputs(node)
        below = []
        if (mean := _as_mean(node, inputs)) is not None:
            means.append(mean)
        elif kind in _LOSSES and _torch.saved(node, "reduction") == _SUM and not is_scaled:
            sums.append(node)
        elif kind in _LINEAR and len(found) < _MOST_NODES:
            below = [(each, is_scaled) for each in inputs]
        elif _is_scaling(node, inputs):
            # A constant may be one over this rank's samples, which would make a sum a mean.
            below = [(inputs[0], True)]
            if kind in _DIVIDING and _is_number(divisor := _torch.saved(node, "other")):
                divisors.add(float(divisor))
        else:
            has_others = True
        found += [pair for pair in dict.fromkeys(below) if pair[0] not in seen]
        seen.update(each for each, _ in below)
    return Head(means, sums, has_others, divisors)


def _as_mean(node: Any, inputs: list[Any]) -> MeanTerm | None:
    kind = type(node).__name__
    if kind in _LOSSES and _torch.saved(node, "reduction") == _MEAN:
        if kind in _BY_TOTAL_WEIGHT:  # which covers ignore_index and class weights
            count = _torch.saved(node, "total_weight")
            return None if count is None else MeanTerm(node, count)
        source, output = next(edge for edge in node.next_functions if edge[0] is not None)
        return MeanTerm(node, math.prod(_torch.output_shape(source, output)))
    if kind == "DivBackward0" and _is_scaling(node, inputs):
        count = _torch.saved(node, "other")
        if count is not None and not _is_number(count) and all(map(_is_sum, _terms(inputs[0]))):
            return MeanTerm(node, count.detach().reshape(()), divides=True)
    return None


def _terms(node: Any) -> Iterator[Any]:
    nodes = [node]
    for each in nodes:
        inputs = _inputs(each)
        is_linear = type(each).__name__ in _LINEAR or _is_scaling(each, inputs)
        if is_linear and len(nodes) < _MOST_NODES:
            nodes += inputs
        else:
            yield each


def _is_sum(node: Any) -> bool:
    kind = type(node).__name__
    if kind in _LOSSES:
        return bool(_torch.saved(node, "reduction") == _SUM)
    return kind in ("SumBackward0", "SumBackward1")


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _is_scaling(node: Any, inputs: list[Any]) -> bool:
    """Says whether the node multiplies or divides one term by something that has no gradient."""
    kind = type(node).__name__
    is_product = kind in _MULTIPLYING or (kind in _DIVIDING and node.next_functions[0][0])
    return bool(is_product) and len(inputs) == 1


def _is_number(value: Any) -> bool:
    """Autograd saves a Python number as a tensor, which still gives way in type promotion."""
    if not isinstance(value, Tensor):
        return isinstance(value, int | float)
    if value.dtype not in (torch.int64, torch.float64):
        return False
    narrow = torch.float16 if value.is_floating_point() else torch.int8
    return torch.result_type(value, torch.empty((), dtype=narrow, device="cpu")) == narrow
