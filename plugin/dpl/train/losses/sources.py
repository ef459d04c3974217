"""Follows a term of a loss back through autograd's graph, to find what it is over.

- A selection, as in `errors[mask].mean()`. Its number of elements is this rank's count.
- One sample, as in `for out, y in zip(outs, ys)`. The loss is then a mean over the samples.
- A gather, as in `loader.gather(out).sum()`. Every rank then has the whole batch's value.
- The parameters alone, as in a penalty on their size. Every rank has that value too.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import nn
from torch.autograd.graph import GradientEdge

from dpl import _torch
from dpl.train import graphs
from dpl.train.graphs import Edge, edges_of, first_edge, inputs_of, kind_of
from dpl.train.group import training_group
from dpl.train.losses import kinds

_MOST_NODES = 16  # between a term and its selection
_IS_GATHER = "dpl: gather"
_MOVING = kinds.ARRANGING | kinds.TRANSPOSING


def selection_of(term: Any) -> Any:
    """Finds the node at which a mask or an index has selected the rows of a mean or a sum, if any.

    A term with no selection may be over layers or time steps, so its elements count no samples.
    """
    node = _selection_behind(first_edge(term))
    # A script that loops over the samples means a mean over those, whatever each selects.
    return None if node is None or entry_of(node) else node


def joins_selections(term: Any) -> bool:
    """Says whether the term is over a `torch.cat` that has a selection among its parts."""
    behind = (node for node, _ in _row_by_row(first_edge(term)))
    parts = next((node.next_functions for node in behind if kind_of(node) == "Cat"), ())
    found = (_selection_behind(graphs.behind_hooks(part)) for part in parts[:_MOST_NODES])
    selections = list(filter(None, found))
    entries = list(map(entry_of, selections))
    if len(parts) > 1 and any(entries) and all(each == entries[0] for each in entries):
        return False  # all are from one sample, as in a loop over the samples
    # What is selected from a mean or a sum over the batch does not grow with the share.
    edges = (edge for each in selections for edge in _row_by_row(first_edge(each)))
    is_pooled = any(kind_of(node) in ("Mean", "Sum") and _pools_rows(node, n) for node, n in edges)
    return bool(selections) and not is_pooled


def _selection_behind(edge: Edge) -> Any:
    for node, _ in _row_by_row(edge):
        if kind_of(node) in kinds.SELECTING:
            source = inputs_of(node)[0]
            if kind_of(source) == "Stack" and _torch.saved(source, "dim") == 0:
                continue  # it selects among heads or terms that the script has listed
            return None if _is_of_parameters(source) else node
    return None


class TensorEntry(NamedTuple):
    place: int
    shape: Sequence[int]  # of the tensor that has the entry


def entry_of(term: Any) -> TensorEntry | None:
    """Finds the one entry of a tensor that the term is over, as in a loop over that tensor.

    The entries of a stack are heads or steps that the script has listed, and so do not count. Nor
    does one that is counted from the end, as the last layer is.
    """
    for node, number in _row_by_row(first_edge(term)):
        if kind_of(node) in kinds.PICKING and _torch.saved(node, "dim") == 0:
            place = _torch.saved(node, "index") if kind_of(node) == "Select" else number
            edge = first_edge(node)
            shape = _torch.output_shape(*edge)
            is_sample = kind_of(edge[0]) != "Stack" and place in range(shape[0])
            return TensorEntry(place, shape) if is_sample else None
    return None


def terms_of_samples(terms: Iterable[Any], rows: float) -> set[Any]:
    """Finds the terms that are each over one sample, which the script has picked from the share."""
    found = ((term, entry_of(term)) for term in terms)
    entries = {term: entry for term, entry in found if entry and entry.shape[0] == rows}
    # If an entry has that many rows too, it may be the last of as many layers of an RNN.
    takes_all = len({entry.place for entry in entries.values()}) == rows
    return {term for term, entry in entries.items() if takes_all or entry.shape[1:2] != [rows]}


def _row_by_row(edge: Edge) -> Iterator[Edge]:
    """Yields an edge and those behind it, as far as each operation keeps its input's rows."""
    edges = [edge]
    for node, number in islice(edges, _MOST_NODES):
        yield node, number
        # A slice may keep only some rows, as of padded steps. A product has those of its first
        # operand, and if that is a constant, such as a graph's adjacency, it mixes the second's.
        if kind_of(node) in ("Mm", "Slice") and node.next_functions[0][0] is not None:
            edges.append(first_edge(node))
        elif kind_of(node) in kinds.KEEPING_ROWS and not _pools_rows(node, number):
            edges += [each for each in _sources_of_rows(node, number) if each not in edges]


def _pools_rows(node: Any, number: int) -> bool:
    """Says whether the node combines its input's rows, going by its recorded dimensions.

    The lengths cannot tell, since the result may have as many rows as the input by chance.
    """
    if kind_of(node) not in kinds.POOLING:
        return False
    dims = _torch.saved(node, "dim")
    first = {0, 2**64 - len(_torch.output_shape(*edges_of(node)[0]))}  # torch gives them unsigned
    is_along_rows = not first.isdisjoint(dims if isinstance(dims, tuple) else [dims])
    is_term = kind_of(node) in kinds.REDUCING and not _torch.output_shape(node, number)
    return is_along_rows or is_term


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
    # A scalar parameter is no penalty by itself. It may be each sample's term, times their number.
    behind = map(kind_of, graphs.nodes_behind([GradientEdge(term, 0)]))
    is_penalty = _is_of_parameters(term) and not kinds.REDUCING.isdisjoint(behind)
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
            fits = kind in _MOVING or kind in kinds.REDUCING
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


def _sources_of_rows(node: Any, number: int) -> list[Edge]:
    """Lists the inputs that have a row for each row of the result. A scalar comes from all."""
    if not (rows := _torch.output_shape(node, number)[:1]) or kind_of(node) in _MOVING:
        return edges_of(node)
    return [edge for edge in edges_of(node) if _torch.output_shape(*edge)[:1] == rows]
