"""Decides what happens when ranks announce different things. Pure, so all reach one verdict."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dpl.comm.errors import camps, list_sides, outvoted
from dpl.comm.operation import Header, Notes

# The channel on which a rank says that it can never come; the note is a Failure.
REFUSAL = "refusal"
_LONGEST_VALUE = 200


class Offer(NamedTuple):
    """The oldest operation that a rank has on one channel."""

    header: Header
    note: Hashable = None
    site: str = ""
    advice: str = ""
    awaited: bool = False


class Declaration(NamedTuple):
    offers: Sequence[Offer]
    certain: bool = True  # no other thread could announce more while this rank waits
    stands_in_for: frozenset[str] = frozenset()  # kinds that it would serve while it waits
    wants_reset: bool = False


class Failure(NamedTuple):
    channel: Hashable
    message: str
    culprits: tuple[int, ...]
    cause: Hashable = None  # the cycle of waits, if a refusal broke one


@dataclass
class Verdict:
    reset: bool = False
    ready: list[tuple[Hashable, Notes]] = field(default_factory=list)
    failed: list[tuple[Failure, Sequence[int]]] = field(default_factory=list)  # and on which ranks
    to_serve: tuple[Header, Sequence[int]] | None = None  # and by which ranks
    lacking: dict[Hashable, list[int]] = field(default_factory=dict)

    @property
    def fruitless(self) -> bool:
        return not (self.reset or self.ready or self.failed or self.to_serve)


def judge(declarations: Sequence[Declaration], ranks: Sequence[int]) -> Verdict:
    """The verdict counts ranks within the group; messages and culprits use the global `ranks`."""
    if any(declaration.wants_reset for declaration in declarations):
        return Verdict(reset=True)
    channels: dict[Hashable, dict[int, Offer]] = {}
    for index, declaration in enumerate(declarations):
        for offer in declaration.offers:
            channels.setdefault(offer.header.channel, {})[index] = offer
    verdict = Verdict()
    if refusals := channels.get(REFUSAL):
        others = [index for index in range(len(ranks)) if index not in refusals]
        for failure in dict.fromkeys(offer.note for offer in refusals.values()):
            assert isinstance(failure, Failure)
            verdict.failed += [(failure, others), (failure._replace(channel=REFUSAL), [*refusals])]
        return verdict

    for channel, offers in channels.items():
        if len(offers) < len(ranks):
            verdict.lacking[channel] = [i for i in range(len(ranks)) if i not in offers]
        elif len({offer.header for offer in offers.values()}) == 1:
            verdict.ready.append((channel, camps((i, o.note) for i, o in offers.items())))
        else:
            verdict.failed.append((_disagreement(channel, offers, ranks), [*offers]))
    if verdict.fruitless:
        _break_standstill(verdict, declarations, channels, ranks)
    return verdict


def _break_standstill(
    verdict: Verdict,
    declarations: Sequence[Declaration],
    channels: dict[Hashable, dict[int, Offer]],
    ranks: Sequence[int],
) -> None:
    waits = {
        index: offer
        for index, declaration in enumerate(declarations)
        for offer in declaration.offers
        if offer.awaited
    }
    for channel, lacking in verdict.lacking.items():
        header = next(iter(channels[channel].values())).header
        if all(i in waits and header.kind in declarations[i].stands_in_for for i in lacking):
            verdict.to_serve = header, lacking
            return
    if len(waits) < len(ranks) or not all(declaration.certain for declaration in declarations):
        return
    sides = {ranks[i]: f"{describe(offer.header)} at {offer.site}" for i, offer in waits.items()}
    advice = dict.fromkeys(offer.advice for offer in waits.values() if offer.advice)
    message = "\n".join([never_matching(sides), *advice])
    parties = camps((ranks[i], offer.header.channel) for i, offer in waits.items())
    culprits = tuple(outvoted(parties.values()))
    verdict.failed += [(Failure(c, message, culprits), [*channels[c]]) for c in parties]


def _disagreement(channel: Hashable, offers: dict[int, Offer], ranks: Sequence[int]) -> Failure:
    headers = [offer.header for offer in offers.values()]
    if len({header.kind for header in headers}) > 1:
        topic = "which operation comes next"
    else:
        shared = set.intersection(*(set(header.details) for header in headers))
        labels = dict.fromkeys(
            d[0] for header in headers for d in header.details if d not in shared
        )
        topic = f"the {' and the '.join(labels)} in {headers[0].kind}"
    sides = {ranks[i]: f"{describe(offer.header)} at {offer.site}" for i, offer in offers.items()}
    parties = camps((ranks[i], offer.header) for i, offer in offers.items())
    message = f"the ranks disagree on {topic}:\n{list_sides(sides)}"
    return Failure(channel, message, tuple(outvoted(parties.values())))


def describe(header: Header) -> str:
    values = ", ".join(f"{label}={str(value)[:_LONGEST_VALUE]}" for label, value in header.details)
    return f"{header.kind}({values})"


def never_matching(sides: dict[int, str]) -> str:
    return (
        f"the ranks wait for each other, in operations that can never match:\n{list_sides(sides)}"
    )
