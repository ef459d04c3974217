"""Recognizes a mean over what a mask has selected, such as `errors[mask].mean()`.

A plain `.mean()` may be over layers or time steps, so its number of elements says nothing about the
samples. After a mask, that number is the count of the things that the loss is over.
"""

from itertools import islice
from typing import Any

import torch

from dpl import _torch
from dpl.train.graphs import inputs_of, kind_of

RESHAPING = {"Alias", "ReshapeAlias", "Squeeze", "Unsqueeze", "UnsafeView", "View"}
# Operations that can keep a row for each row of their input.
_BY_ROW = {"Abs", "Add", "Clamp", "ClampMax", "ClampMin", "Div", "Exp", "Log", "Log1P", "Mul"}
_BY_ROW |= {"Neg", "Pow", "Relu", "Rsub", "Sigmoid", "LogSigmoid", "Softplus", "Sqrt", "Sub"}
_BY_ROW |= {"Addmm", "Clone", "Gather", "Mm", "ToCopy", "Where"}
_BY_ROW |= {"LinalgVectorNorm", "LogSoftmax", "Mean", "Select", "Softmax", "Sum"}
_BY_ROW |= {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss", "MseLoss", "NllLoss"}
_BY_ROW |= {"SmoothL1Loss", "SoftMarginLoss"}
_MOST_NODES = 32
_HAS_MASK = "dpl: has a mask"


def is_over_selection(mean: Any) -> bool:
    edges = [mean.next_functions[0]]
    for node, number in islice(edges, _MOST_NODES):
        kind, rows = kind_of(node), _torch.output_shape(node, number)[:1]
        if kind in RESHAPING or kind in _BY_ROW:
            below = [edge for edge in node.next_functions if edge[0] and edge not in edges]
            edges += [e for e in below if kind in RESHAPING or _torch.output_shape(*e)[:1] == rows]
        elif _has_mask(node) and inputs_of(inputs_of(node)[0]):  # or it selects from a parameter
            return True
    return False


def _has_mask(node: Any) -> bool:
    """Keeps the answer, since dpl.average may ask after backward has freed the graph."""
    if kind_of(node) != "Index":
        return kind_of(node) == "MaskedSelect"
    if (indices := _torch.saved(node, "indices")) is not None:
        node.metadata[_HAS_MASK] = any(i is not None and i.dtype is torch.bool for i in indices)
    return bool(node.metadata.get(_HAS_MASK))
