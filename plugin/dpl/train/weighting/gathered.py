"""Finds the terms of a loss that every rank computes on the gathered batch.

Such a term is the whole batch's already, so a sum among them must not be added up over the ranks.
"""

from typing import Any

from torch.autograd.graph import GradientEdge

from dpl import _torch
from dpl.train import graphs
from dpl.train.graphs import inputs_of, kind_of
from dpl.train.group import training_group
from dpl.train.weighting.loss_terms import ARRANGING

_IS_GATHER = "dpl: gather"


def note_gather(node: Any) -> None:
    node.metadata[_IS_GATHER] = True
    training_group(None).has_gathered_gradients = True


def depends_on_gather(term: Any) -> bool:
    if not training_group(None).has_gathered_gradients:
        return False
    behind = graphs.nodes_behind([GradientEdge(term, 0)])
    return any(_IS_GATHER in node.metadata for node in behind)


def is_whole(term: Any) -> bool:
    """Follows the term's rows back through the graph, and says if they all come from gathers."""
    if not training_group(None).has_gathered_gradients:
        return False
    edges, has_gather = [(term, 0)], False
    for node, number in edges:
        if _IS_GATHER in node.metadata:
            has_gather = True
            continue
        rows = _torch.output_shape(node, number)[:1]
        sources = [edge for edge in node.next_functions if edge[0] is not None]
        if rows and kind_of(node) not in ARRANGING:
            sources = [edge for edge in sources if _torch.output_shape(*edge)[:1] == rows]
        if not sources and not _is_parameter(node):
            return False
        edges += [edge for edge in sources if edge not in edges]
    return has_gather


def _is_parameter(node: Any) -> bool:
    """Also true for a parameter's transpose, whose length may be that of the batch by chance."""
    return len(node.next_functions) < 2 and not any(map(inputs_of, inputs_of(node)))
