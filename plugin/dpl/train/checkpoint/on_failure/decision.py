"""Chooses the step that the survivors of a failure save. It is pure."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dpl.errors import group_by_value, name_ranks
from dpl.train.checkpoint.comparison import Findings, Summary, findings_of

DRIFTED = "the replicas have drifted apart"


class Offer(NamedTuple):
    """What a survivor has."""

    step: int = 0  # counts the calls of save_on_failure
    problem: str = ""  # why it cannot write that step
    label: str = ""
    summary: Summary | None = None
    known: Findings = Findings({}, {})  # from when the ranks could still compare, and its layout


class StepChoice(NamedTuple):
    writers: Sequence[int] = ()
    text: str = ""  # the step's label, or why nothing is saved
    findings: Findings = Findings({}, {})
    number: int = 0  # that the checkpoint is expected to get


def decide(offers: Mapping[int, Offer]) -> StepChoice:
    """Chooses the newest step for which the survivors hold every part."""
    problems = [offer.problem for _, offer in sorted(offers.items()) if offer.problem]
    if DRIFTED in problems:
        return StepChoice(text=DRIFTED)
    able = group_by_value(
        (rank, offer.step) for rank, offer in sorted(offers.items()) if offer.summary
    )
    for _, ranks in sorted(able.items(), reverse=True):
        summaries = ((rank, summary) for rank in ranks if (summary := offers[rank].summary))
        findings = findings_of(group_by_value(summaries))
        if any(subject.kind is None for subject in findings.differing):
            return StepChoice(text=DRIFTED)
        for rank in ranks:
            findings = offers[rank].known | findings
        if not (lost := _first_lost(findings, ranks, offers)):
            return StepChoice(ranks, offers[ranks[0]].label, findings)
        problems.insert(0, lost)
    return StepChoice(text=problems[0] if problems else "")


def _first_lost(findings: Findings, ranks: Collection[int], offers: Mapping[int, Offer]) -> str:
    present = set(ranks)
    for sets, what in findings.needs.items():
        for holders in sets:
            if present.isdisjoint(holders):
                if alive := [rank for rank in holders if rank in offers]:
                    why = offers[alive[0]].problem or "it is at another step"
                    return f"{what} is on {name_ranks(holders)} alone, and {why}"
                return f"{what} went with {name_ranks(holders)}"
    return ""
