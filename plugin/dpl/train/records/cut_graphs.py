"""Refuses a training pass that has gathered a part of its graph, and not said `grad=`.

Gathering a finished pass's results, or those of an evaluation, is no such case. So the verdict
waits for step(): either backward has since run through the gathered tensor, or the parameters
behind it have got no gradient at all.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dpl.comm import world
from dpl.comm.engine.call_site import call_site
from dpl.comm.no_compile import no_compile
from dpl.comm.warn import refuse
from dpl.train import graphs

_CUT = (
    "this gather cuts the graph of a training pass, so no gradient flows back through its result. "
    "If the loss depends on that, as a contrastive one does, give grad=True. If it is only logged, "
    "give grad=False."
)


class _Cut:
    def __init__(self, tensor: Tensor, speaks: bool) -> None:
        self.speaks, self.reached = speaks, False
        leaf, _ = next(graphs.leaves_behind([tensor]), (None, None))
        self.leaf = None if leaf is None else weakref.ref(leaf)
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(self._reach)

    @no_compile
    def _reach(self, _: Any) -> None:
        self.reached = True


class CutGraphs:
    """The whole job has one, since a gather's group need not be the optimizer's."""

    def __init__(self) -> None:
        self._pending: dict[str, _Cut] = {}  # the latest of each line
        self._told: set[str] = set()

    def note(self, tensor: Tensor, group: world.Group | None) -> None:
        # A parameter is gathered to be looked at, and a loss to be logged.
        if tensor.grad_fn is None or tensor.numel() == 1:
            return
        if (site := call_site()) not in self._told:
            self._pending[site] = _Cut(tensor, world.rank(group) == 0)

    def check(self, parameters: Iterable[Tensor]) -> None:
        """Called by step(), with the parameters that it updates."""
        untrained = {id(p) for p in parameters if p.grad is None} if self._pending else ()
        while self._pending:
            site, cut = self._pending.popitem()
            if cut.reached or (cut.leaf is not None and id(cut.leaf()) in untrained):
                self._told.add(site)
                refuse(_CUT, cut.speaks, site)
