from unittest import mock

from dpl_launcher.runtime import deadline_clock


def test_the_clock_stands_still_in_pauses_and_suspensions_and_then_goes_on(monkeypatch):
    monkeypatch.setattr(deadline_clock, "_state", [0.0])
    monkeypatch.setattr(deadline_clock, "_last", (10.0, 0.0))
    monkeypatch.setattr(deadline_clock, "_LONGEST_STEP", 5)
    monkeypatch.setattr(deadline_clock, "time", time := mock.Mock())
    shown = []
    for moment, paused in [
        (10, True),
        (15, True),
        (20, False),
        (23, True),
        (40, False),
        (41, False),
        (900, False),  # suspended
        (902, False),
    ]:
        time.monotonic.return_value = moment
        deadline_clock.set_paused(paused)
        shown.append(deadline_clock.now())
    assert shown == [10, 10, 10, 13, 13, 14, 19, 21]
