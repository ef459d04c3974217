"""Chooses the step that the survivors of a failure save. It is pure."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dpl.errors import group_by_value, name_ranks

DRIFTED = "the replicas have drifted apart"


class Offer(NamedTuple):
    """What a survivor has. It travels as JSON."""

    newest: int  # the number of the last checkpoint that it knows to have been begun
    step: int = 0  # counts the calls of save_on_failure
    problem: str = ""  # why it cannot write that step
    label: str = ""
    saved_as: str = ""  # a checkpoint that was begun since
    checksums: Mapping[str, int] = {}  # by set of replicas
    needs: Sequence[tuple[str, Sequence[Sequence[int]]]] = ()  # see snapshot.Need


class StepChoice(NamedTuple):
    number: int
    writers: Sequence[int] = ()
    text: str = ""  # the step's label, or why nothing is saved


def decide(offers: Mapping[int, Offer]) -> StepChoice:
    """Takes the newest step of which the ranks that have it hold all."""
    number = max(offer.newest for offer in offers.values()) + 1
    problems = [offer.problem for _, offer in sorted(offers.items()) if offer.problem]
    if DRIFTED in problems:
        return StepChoice(number, text=DRIFTED)
    able = group_by_value(
        (rank, offer.step)
        for rank, offer in sorted(offers.items())
        if offer.step and not offer.problem
    )
    for _, ranks in sorted(able.items(), reverse=True):
        held = [offers[rank] for rank in ranks]
        sums = {each for offer in held for each in offer.checksums.items()}
        if len(sums) > len(dict(sums)):
            return StepChoice(number, text=DRIFTED)
        if not (lost := _first_lost(held, ranks, offers)):
            return StepChoice(number, ranks, held[0].label)
        problems.insert(0, lost)
    return StepChoice(number, text=problems[0] if problems else "")


def _first_lost(held: Sequence[Offer], ranks: Collection[int], offers: Mapping[int, Offer]) -> str:
    present = set(ranks)
    for what, sets in (need for offer in held for need in offer.needs):
        for holders in sets:
            if present.isdisjoint(holders):
                if alive := [rank for rank in holders if rank in offers]:
                    why = offers[alive[0]].problem or "it is at another step"
                    return f"{what} is on {name_ranks(holders)} alone, and {why}"
                return f"{what} went with {name_ranks(holders)}"
    return ""
