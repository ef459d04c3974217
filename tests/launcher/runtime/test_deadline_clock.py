from unittest import mock

from dpl_launcher.runtime import deadline_clock


def test_the_clock_stands_still_in_each_pause_and_then_goes_on(monkeypatch):
    monkeypatch.setattr(deadline_clock, "_state", [0.0])
    monkeypatch.setattr(deadline_clock, "time", time := mock.Mock())
    shown = []
    for moment, paused in [
        (10, True),
        (15, True),
        (20, False),
        (23, True),
        (40, False),
        (41, False),
    ]:
        time.monotonic.return_value = moment
        deadline_clock.set_paused(paused)
        shown.append(deadline_clock.now())
    assert shown == [10, 10, 10, 13, 13, 14]
