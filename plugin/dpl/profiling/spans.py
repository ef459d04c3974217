"""Turns the tracer's log into spans, and adds those of waiting. Pure.

A thread is waiting while it is blocked in a collective and no transfer is under way.
"""

from typing import NamedTuple

from dpl.tracing import Activity, Entry, Kind


class Span(NamedTuple):
    """Times are nanoseconds on the tracer's clock."""

    activity: Activity
    begin: int
    end: int
    bytes_sent: int = 0


class SpanBuilder:
    def __init__(self, now: int) -> None:
        self._now = now
        self._open: dict[tuple[Kind, str], Entry] = {}
        self._waiting: Entry | None = None
        self._spans: list[Span] = []

    def enter(self, entry: Entry) -> None:
        time, activity, ends, failed, bytes_sent = entry
        key = activity[:2]
        outermost = self._open.get(key)
        if (outermost is None or outermost.activity is not activity) if ends else outermost:
            return  # nested in another of its kind
        self._now = max(self._now, time)  # two threads may log slightly out of turn
        if outermost is None:
            self._open[key] = Entry(self._now, activity)
        else:
            del self._open[key]
            self._spans.append(Span(activity, outermost.time, self._now, bytes_sent))
        is_bookkeeping = activity.kind is Kind.COLLECTIVE and ends and not failed
        if self._waiting and not is_bookkeeping:  # that is the engine's, after the transfer
            self._spans.append(Span(self._waiting.activity, self._waiting.time, self._now))
        self._waiting = self._wait_under_way()

    def _wait_under_way(self) -> Entry | None:
        by_kind = {kind: entry for (kind, _), entry in reversed(self._open.items())}
        if Kind.COLLECTIVE not in by_kind or Kind.TRANSFER in by_kind:
            return None
        return Entry(self._now, by_kind[Kind.COLLECTIVE].activity._replace(kind=Kind.WAITING))

    def take_spans(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans

    def unfinished(self, now: int) -> list[Span]:
        entries = [*self._open.values(), *filter(None, [self._waiting])]
        return [Span(entry.activity, entry.time, now) for entry in entries]
