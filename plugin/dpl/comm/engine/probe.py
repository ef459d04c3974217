"""Finds out that another rank waits on a channel, without matching it; as MPI_Probe does."""

import copy
from collections.abc import Callable, Hashable

from dpl.comm.engine.operation import Header, Operation


class Probe(Operation):
    """Ends with True once another rank has an operation on `target`, and this rank has none.

    It lies on a channel of this rank's own, so it never matches, and each round that it joins
    becomes a negotiation. That shows what the others have pending. A round cannot be left halfway,
    so a probe is not withdrawn: the first negotiation that finds it unwanted ends it with False.
    """

    advice = ""
    any_thread = on_host = True
    _wait: Operation | None = None

    def __init__(self, rank: int, target: Hashable, kind: str, wanted: Callable[[], bool]) -> None:
        self.header = Header(("probe", rank, target), kind)
        self.target, self.wanted = target, wanted

    def begin_wait(self, site: str, timeout: float | None) -> None:
        """A probe may outlast many waits of the script, and each has deadlines of its own."""
        wait = copy.copy(self)
        wait.site, wait.timeout, wait._wait = site, timeout, None
        self._wait = wait

    def end_wait(self) -> None:
        self._wait = None

    def watched(self) -> Operation | None:
        return self._wait
