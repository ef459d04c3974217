from dpl.profiling.spans import SpanBuilder
from dpl.tracing import Activity, Entry, Kind

SECOND = 10**9


def replay(*spans):
    """Each is (kind, begin, end or None, and perhaps a thread), in seconds."""
    entries = []
    for kind, begin, end, *thread in spans:
        activity = Activity(kind, *thread or ["main"])
        entries.append(Entry(begin * SECOND, activity))
        entries += [] if end is None else [Entry(end * SECOND, activity, ends=True)]
    builder = SpanBuilder(0)
    for entry in sorted(entries, key=lambda entry: entry.time):
        builder.enter(entry)
    return builder


def outline(spans):
    return sorted((s.activity.kind, s.begin // SECOND, s.end // SECOND) for s in spans)


def test_waiting_lies_between_the_transfers_while_the_script_is_blocked():
    builder = replay(
        (Kind.BACKWARD, 1, 20),
        (Kind.TRANSFER, 2, 6, "progress"),
        (Kind.COLLECTIVE, 5, 19),
        (Kind.TRANSFER, 13, 18),
        (Kind.UPDATE, 21, 24),
    )
    assert [span for span in outline(builder.take_spans()) if "waiting" in span] == [
        ("waiting", 6, 13)
    ]
    assert builder.take_spans() == []


def test_only_the_outermost_of_a_kind_counts():
    builder = replay((Kind.BACKWARD, 1, 9), (Kind.BACKWARD, 2, 3), (Kind.BACKWARD, 4, 5, "other"))
    assert outline(builder.take_spans()) == [("backward", 1, 9), ("backward", 4, 5)]


def test_a_wait_that_has_not_ended_shows():
    builder = replay((Kind.BACKWARD, 1, None), (Kind.COLLECTIVE, 2, None))
    expected = [("backward", 1, 9), ("collective", 2, 9), ("waiting", 2, 9)]
    assert outline(builder.unfinished(9 * SECOND)) == expected
