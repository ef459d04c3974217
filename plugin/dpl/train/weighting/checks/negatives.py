"""Refuses a contrastive loss whose negatives are only the other samples of this rank's share.

Such a loss is a cross entropy over the similarities of two sets of embeddings, in which each row's
label is its own position. All of that is in autograd's graph.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dpl import _torch
from dpl.train import graphs
from dpl.train.graphs import inputs_of, kind_of
from dpl.train.group import TrainingGroup
from dpl.train.losses import kinds
from dpl.train.losses.loss_terms import Head

# Between the similarities and the softmax: a temperature, a margin, a mask, a transposition.
_ON_THE_WAY = {"Add", "Div", "LogSoftmax", "MaskedFill", "Mul", "Neg", "Sub"}
_ON_THE_WAY |= {"Clone", "ToCopy", *kinds.TRANSPOSING}
# What makes an embedding from a sample. A classifier's weights have none of these behind them.
_LAYERS = {"Addmm", "Convolution", "Embedding", "EmbeddingBag", "Index", "Mm"}
_LAYERS |= {"CheckpointFunctionBackward", "CompiledFunctionBackward"}  # each for many layers
_COUPLED = (
    "this loss takes the other samples of a rank's share as negatives, where one process takes "
    "those of the whole batch. Compute it on all ranks' embeddings, from "
    "loader.gather(embeddings, grad=True), with a dpl.DataLoader. To keep the negatives to each "
    'share, give DistributedOptimizer loss_reduction="mean".'
)


def refuse_in_batch_negatives(owner: TrainingGroup, head: Head, rows: int, all_rows: int) -> None:
    """`rows` are those of this pass, and `all_rows` those of the whole batch."""
    for node in [mean.node for mean in head.means] + head.sums if 0 < rows < all_rows else ():
        if kind_of(node) != "NllLoss":
            continue
        source, number = graphs.first_edge(node)
        *anchors, candidates = _torch.output_shape(source, number)
        # Each sample may bring several views or hard negatives, but not more than there are rows.
        is_of_share = candidates % rows == 0 and candidates <= rows * rows
        is_of_share &= len(anchors) == 1 and anchors[0] % rows == 0 and candidates % all_rows != 0
        labels = _torch.saved(node, "target") if is_of_share else None
        if labels is not None and _compares_samples(source):
            places = torch.arange(len(labels), device=labels.device)
            is_own_place = ((labels - places) % rows == 0).all()
            owner.objections.refuse_if(is_own_place, _COUPLED, owner.scheduler.rank == 0)


def _compares_samples(scores: Any) -> bool:
    nodes = [scores]
    for node in nodes:
        if (kind := kind_of(node)) == "Mm":
            return _has_no_weight(node)
        if kind == "Sum":  # of a broadcast product, as in cosine_similarity
            return any(kind_of(each) == "Mul" and _has_no_weight(each) for each in inputs_of(node))
        if kind in _ON_THE_WAY and len(nodes) < 32:
            nodes += inputs_of(node)
    return False


def _has_no_weight(product: Any) -> bool:
    return not (_is_weight(product, 0) or _is_weight(product, 1))


def _is_weight(product: Any, side: int) -> bool:
    if (node := product.next_functions[side][0]) is None:  # it is frozen
        values = _torch.saved(
            product, ("self", "mat2" if kind_of(product) == "Mm" else "other")[side]
        )
        return not isinstance(values, Tensor) or isinstance(_torch.base_of(values), nn.Parameter)
    behind = graphs.nodes_behind([torch.autograd.graph.GradientEdge(node, 0)])
    return _LAYERS.isdisjoint(map(kind_of, behind))
