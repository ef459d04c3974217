"""Decides what happens when ranks announce different things. Pure, so all decide alike."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dpl.comm.engine.operation import AllMetadata, Header
from dpl.errors import group_by_value, list_sides, outvoted

# The channel on which a rank says that it can never come; the metadata is a Failure.
REFUSAL = "refusal"
_LONGEST_VALUE = 200


class Request(NamedTuple):
    """The oldest operation that a rank has on one channel."""

    header: Header
    metadata: Hashable = None
    site: str = ""
    advice: str = ""
    awaited: bool = False
    salt: int | None = None  # stands for its thread; None fits any


class RequestList(NamedTuple):
    """All that one rank has pending."""

    requests: Sequence[Request]
    certain: bool = True  # no other thread could announce more while this rank waits
    shadows: frozenset[str] = frozenset()  # kinds that it would serve while it waits
    wants_reset: bool = False
    is_waiting: bool = False  # or else its progress thread has come, while the script goes on


class Failure(NamedTuple):
    channel: Hashable
    message: str
    culprits: tuple[int, ...]
    cause: Hashable = None  # the cycle of waits, if a refusal broke one
    advice: str = ""


@dataclass
class Response:
    """What all ranks do next: reset, run, fail or shadow operations, or else wait."""

    reset: bool = False
    ready: list[tuple[Hashable, AllMetadata]] = field(default_factory=list)
    failed: list[tuple[Failure, Sequence[int]]] = field(default_factory=list)  # and on which ranks
    to_serve: tuple[Header, Sequence[int]] | None = None  # and by which ranks
    lacking: dict[Hashable, list[int]] = field(default_factory=dict)
    # Ready or failed, but given by different threads: pairing.py has the last word.
    mixed: list[Hashable] = field(default_factory=list)

    @property
    def fruitless(self) -> bool:
        return not (self.reset or self.ready or self.failed or self.to_serve)

    @property
    def unexplained(self) -> bool:
        """Is there just one mismatch, so that what the ranks did before may bear on it?"""
        messages = {failure.message for failure, _ in self.failed}
        return len(messages) == 1 and all(each.channel != REFUSAL for each, _ in self.failed)


def negotiate(request_lists: Sequence[RequestList], ranks: Sequence[int]) -> Response:
    """Matches the ranks' requests.

    The response counts ranks within the group; messages and culprits use the global `ranks`.
    """
    if any(request_list.wants_reset for request_list in request_lists):
        return Response(reset=True)
    channels: dict[Hashable, dict[int, Request]] = {}
    for index, request_list in enumerate(request_lists):
        for request in request_list.requests:
            channels.setdefault(request.header.channel, {})[index] = request
    response = Response()
    if refusals := channels.get(REFUSAL):
        others = [index for index in range(len(ranks)) if index not in refusals]
        for failure in dict.fromkeys(request.metadata for request in refusals.values()):
            assert isinstance(failure, Failure)
            response.failed += [(failure, others), (failure._replace(channel=REFUSAL), [*refusals])]
        return response

    for channel, requests in channels.items():
        if len(requests) < len(ranks):
            response.lacking[channel] = [i for i in range(len(ranks)) if i not in requests]
            continue
        if len({request.salt for request in requests.values()} - {None}) > 1:
            response.mixed.append(channel)
        if len({request.header for request in requests.values()}) == 1:
            response.ready.append(
                (channel, group_by_value((i, o.metadata) for i, o in requests.items()))
            )
        else:
            response.failed.append((_disagreement(channel, requests, ranks), [*requests]))
    if response.fruitless:
        _break_standstill(response, request_lists, channels, ranks)
    return response


def _break_standstill(
    response: Response,
    request_lists: Sequence[RequestList],
    channels: dict[Hashable, dict[int, Request]],
    ranks: Sequence[int],
) -> None:
    waits = {
        index: request
        for index, request_list in enumerate(request_lists)
        for request in request_list.requests
        if request.awaited
    }
    for channel, lacking in response.lacking.items():
        header = next(iter(channels[channel].values())).header
        if all(i in waits and header.kind in request_lists[i].shadows for i in lacking):
            response.to_serve = header, lacking
            return
    if len(waits) < len(ranks) or not all(request_list.certain for request_list in request_lists):
        return
    sides = {
        ranks[i]: f"{describe(request.header)} at {request.site}" for i, request in waits.items()
    }
    advice = dict.fromkeys(request.advice for request in waits.values() if request.advice)
    parties = group_by_value((ranks[i], request.header.channel) for i, request in waits.items())
    culprits = tuple(outvoted(parties.values()))
    failure = Failure(None, never_matching(sides), culprits, advice="\n".join(advice))
    response.failed += [(failure._replace(channel=c), [*channels[c]]) for c in parties]


def _disagreement(channel: Hashable, requests: dict[int, Request], ranks: Sequence[int]) -> Failure:
    headers = [request.header for request in requests.values()]
    if len({header.kind for header in headers}) > 1:
        topic = "which operation comes next"
    else:
        shared = set.intersection(*(set(header.details) for header in headers))
        labels = dict.fromkeys(
            d[0] for header in headers for d in header.details if d not in shared
        )
        topic = f"the {' and the '.join(labels)} in {headers[0].kind}"
    sides = {
        ranks[i]: f"{describe(request.header)} at {request.site}" for i, request in requests.items()
    }
    parties = group_by_value((ranks[i], request.header) for i, request in requests.items())
    message = f"the ranks disagree on {topic}:\n{list_sides(sides)}"
    return Failure(channel, message, tuple(outvoted(parties.values())))


def describe(header: Header) -> str:
    values = ", ".join(f"{label}={str(value)[:_LONGEST_VALUE]}" for label, value in header.details)
    return f"{header.kind}({values})"


def never_matching(sides: dict[int, str]) -> str:
    return (
        f"the ranks wait for each other, in operations that can never match:\n{list_sides(sides)}"
    )
