"""Walks autograd's graphs, from a loss towards the parameters."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dpl import _torch

Root = Tensor | GradientEdge  # what backward() starts from
Edge = tuple[Any, int]  # a node, and the number of one of its operation's results


def nodes_of(roots: Iterable[Root]) -> list[Any]:
    return list(dict.fromkeys(filter(None, map(_node_of, roots))))


def nodes_behind(roots: Iterable[Root]) -> Iterator[Any]:
    """Yields each node once, the nearest first."""
    nodes = nodes_of(roots)
    seen = set(nodes)
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)


def leaves_behind(roots: Iterable[Root]) -> Iterator[tuple[Tensor, Any]]:
    """Yields each tensor that gets a gradient, with the node that accumulates it.

    It does not use `nodes_behind`, since each microbatch pays for this walk of the whole graph.
    """
    nodes = nodes_of(roots)
    seen = {None, *nodes}
    for node in nodes:
        edges = node.next_functions
        if not edges and isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf, node
        for following, _ in edges:
            if following not in seen:
                seen.add(following)
                nodes.append(following)


def behind_hooks(edge: Edge) -> Edge:
    """Skips the nodes of modules' backward hooks, which pass each tensor through as it is."""
    while type(edge[0]) is _torch.ModuleHookNode:
        edge = edge[0].next_functions[edge[1]]
    return edge


def first_edge(node: Any) -> Edge:
    """Its node is None if the operation's first input has no gradient."""
    return behind_hooks(node.next_functions[0])


def edges_of(node: Any) -> list[Edge]:
    return [behind_hooks(edge) for edge in node.next_functions if edge[0] is not None]


def inputs_of(node: Any) -> list[Any]:
    return [behind_hooks(edge)[0] for edge in node.next_functions if edge[0] is not None]


def kind_of(node: Any) -> str:
    """Names the operation that has made the node, whichever of its overloads that was.

    The name of a script's own `Function` keeps its "Backward", so it is never one of torch's.
    """
    return _without_overload(type(node).__name__)


@lru_cache(maxsize=1024)
def _without_overload(name: str) -> str:
    return re.sub(r"Backward\d+$", "", name)


def _node_of(root: Root) -> Any:
    if isinstance(root, GradientEdge):
        return root.node
    return root.grad_fn or (get_gradient_edge(root).node if root.requires_grad else None)
