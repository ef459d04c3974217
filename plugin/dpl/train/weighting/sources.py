"""Follows a term of a loss back through autograd's graph, to find what it is over.

- A selection, as in `errors[mask].mean()`. Its number of elements is this rank's count.
- One sample, as in `for out, y in zip(outs, ys)`. The loss is then a mean over the samples.
- A gather, as in `loader.gather(out).sum()`. Every rank then has the whole batch's value.
- The parameters alone, as in a penalty on their size. Every rank has that value too.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import nn
from torch.autograd.graph import GradientEdge

from dpl import _torch
from dpl.train import graphs
from dpl.train.graphs import edges_of, inputs_of, kind_of
from dpl.train.group import training_group
from dpl.train.weighting import kinds

_MOST_NODES = 16  # between a term and its selection
_IS_GATHER = "dpl: gather"


def selection_of(term: Any) -> Any:
    """Finds the node at which a mask or an index has selected the rows of a mean or a sum, if any.

    A term with no selection may be over layers or time steps, so its elements count no samples.
    """
    for node, _ in _row_by_row(term):
        if kind_of(node) in kinds.SELECTING:
            source = inputs_of(node)[0]
            if kind_of(source) == "Stack" and _torch.saved(source, "dim") == 0:
                continue  # it selects among heads or terms that the script has listed
            # A script that loops over the samples means a mean over those, whatever each selects.
            return None if entry_of(node) or _is_of_parameters(source) else node
    return None


class TensorEntry(NamedTuple):
    place: int
    shape: Sequence[int]  # of the tensor that has the entry


def entry_of(term: Any) -> TensorEntry | None:
    """Finds the one entry of a tensor that the term is over, as in a loop over that tensor.

    The entries of a stack are heads or steps that the script has listed, and so do not count. Nor
    does one that is counted from the end, as the last layer is.
    """
    for node, number in _row_by_row(term):
        if kind_of(node) in kinds.PICKING and _torch.saved(node, "dim") == 0:
            place = _torch.saved(node, "index") if kind_of(node) == "Select" else number
            edge = node.next_functions[0]
            shape = _torch.output_shape(*edge)
            is_sample = kind_of(edge[0]) != "Stack" and place in range(shape[0])
            return TensorEntry(place, shape) if is_sample else None
    return None


def _row_by_row(node: Any) -> Iterator[tuple[Any, int]]:
    """Yields the edges behind a node, as far as each operation keeps its input's rows."""
    edges = list(node.next_functions[:1])
    for each, number in islice(edges, _MOST_NODES):
        yield each, number
        kind = kind_of(each)
        is_term = kind in kinds.REDUCING and not _torch.output_shape(each, number)
        if kind == "Slice":  # which may keep only some, as of a sample's padded steps
            edges.append(each.next_functions[0])
        elif kind in kinds.KEEPING_ROWS and not is_term:
            edges += [edge for edge in _sources_of_rows(each, number) if edge not in edges]


def note_gather(node: Any) -> None:
    node.metadata[_IS_GATHER] = True
    training_group(None).has_gathered_gradients = True


def depends_on_gather(term: Any) -> bool:
    if not training_group(None).has_gathered_gradients:
        return False
    behind = graphs.nodes_behind([GradientEdge(term, 0)])
    return any(_IS_GATHER in node.metadata for node in behind)


def is_whole(term: Any) -> bool:
    """Says whether every rank computes all of the term, so that it must not be added up."""
    is_penalty = kind_of(term) in kinds.REDUCING and _is_of_parameters(term)
    return is_penalty or (training_group(None).has_gathered_gradients and _is_gathered(term))


def _is_of_parameters(node: Any) -> bool:
    """A batch has no gradient, so it shows only in the shapes or in the kinds of operation."""
    for each in graphs.nodes_behind([GradientEdge(node, 0)]):
        kind, edges = kind_of(each), edges_of(each)
        if not edges:
            fits = isinstance(getattr(each, "variable", None), nn.Parameter)
        elif kind in kinds.POINTWISE:
            fits = _torch.output_shape(each, 0) in [_torch.output_shape(*edge) for edge in edges]
        else:
            fits = kind in kinds.ARRANGING or kind in kinds.REDUCING
        if not fits:
            return False
    return True


def _is_gathered(term: Any) -> bool:
    edges, has_gather = [(term, 0)], False
    for node, number in edges:
        if _IS_GATHER in node.metadata:
            has_gather = True
        elif sources := _sources_of_rows(node, number):
            edges += [edge for edge in sources if edge not in edges]
        elif not is_parameter_or_transpose(node):  # whose length may be the batch's by chance
            return False
    return has_gather


def is_parameter_or_transpose(node: Any) -> bool:
    is_single = len(node.next_functions) < 2 and type(node) is not _torch.ReentrantNode
    return is_single and not any(map(inputs_of, inputs_of(node)))


def _sources_of_rows(node: Any, number: int) -> list[tuple[Any, int]]:
    """Lists the inputs that have a row for each row of the result. A scalar comes from all."""
    if not (rows := _torch.output_shape(node, number)[:1]) or kind_of(node) in kinds.ARRANGING:
        return edges_of(node)
    return [edge for edge in edges_of(node) if _torch.output_shape(*edge)[:1] == rows]
