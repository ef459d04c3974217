"""Asks the ranks for more than their requests, in the rare rounds whose response needs that.

Each function here makes one more exchange, so all ranks call it alike, inside a negotiation.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine import pairing
from dpl.comm.engine.callers import Callers, name_of_caller
from dpl.comm.engine.negotiation import Failure, Response, describe
from dpl.comm.engine.operation import Operation
from dpl.errors import group_by_value, list_sides, outvoted


class History(Protocol):
    """Follows the script in one group, so that a mismatch can show what led to it."""

    kinds: frozenset[str]  # of the operations that it wants to see

    def saw(self, operation: Operation) -> None:
        """Called inside a round, once such an operation has succeeded."""

    def record(self, awaited: Operation | None) -> Any:
        """Returns what this rank has done, as a message. Without an operation, it is leaving."""

    def explain(self, records: Mapping[int, Any]) -> str:
        """A pure function of some ranks' records, by global rank. Empty if they show nothing."""


def compare_histories(
    history: History | None, awaited: Operation | None, comm: Communicator, ranks: Sequence[int]
) -> str:
    records = comm.compare(history.record(awaited) if history and awaited else None)
    if history is None or None in records:
        return ""
    return history.explain(dict(zip(ranks, records, strict=True)))


def explain_failures(
    response: Response,
    heads: Mapping[Hashable, Operation],
    awaited: set[Hashable],
    history: History | None,
    comm: Communicator,
    ranks: Sequence[int],
) -> None:
    """Replaces the operations' general advice, where the ranks' histories say more."""
    channels = [failure.channel for failure, _ in response.failed]
    own = next((heads[each] for each in channels if each in awaited), None)
    if advice := compare_histories(history, own, comm, ranks):
        response.failed = [(each._replace(advice=advice), who) for each, who in response.failed]


def judge_threads(
    response: Response,
    operation: Operation,
    callers: Callers,
    comm: Communicator,
    ranks: Sequence[int],
) -> None:
    """Holds back or fails the operations of one channel, if their threads may be racing."""
    channel = operation.header.channel
    own = None if operation.any_thread else callers.origin(operation)
    own_text = f"{describe(operation.header)} at {operation.site}, on {name_of_caller(operation)}"
    origins, sides = {}, {}
    for rank, (origin, text) in zip(ranks, comm.compare((own, own_text)), strict=True):
        if origin is not None:
            origins[rank], sides[rank] = origin, text
    verdict = pairing.judge([*origins.values()], callers.is_default_group(operation))
    if own is not None and verdict is not pairing.Judgement.HOLD:
        callers.note_verdict(operation, verdict, {each.role for each in origins.values()})
    if verdict is not pairing.Judgement.RUN:
        response.ready = [each for each in response.ready if each[0] != channel]
        response.failed = [each for each in response.failed if each[0].channel != channel]
    if verdict is pairing.Judgement.FAIL:
        message = f"several threads use one group at the same time:\n{list_sides(sides)}"
        parties = group_by_value((rank, each.role) for rank, each in origins.items())
        failure = Failure(channel, message, (*outvoted(parties.values()),), advice=pairing.ADVICE)
        response.failed.append((failure, range(comm.size)))
