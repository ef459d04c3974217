"""Finds out that another rank waits on a channel, without matching it; as MPI_Probe does."""

from collections.abc import Callable, Hashable

from dpl.comm.engine.operation import Header, Operation


class Probe(Operation):
    """Ends with True once another rank has an operation on `target`, and this rank has none.

    It lies on a channel of this rank's own, so it never matches, and each round that it joins
    becomes a negotiation. That shows what the others have pending. A round cannot be left halfway,
    so a probe is not withdrawn: the first negotiation that finds it unwanted ends it with False.
    """

    advice = ""
    any_thread = on_host = in_background = True

    def __init__(self, rank: int, target: Hashable, kind: str, wanted: Callable[[], bool]) -> None:
        self.header = Header(("probe", rank, target), kind)
        self.target, self.wanted = target, wanted
