import os
from unittest import mock

from dpl_launcher.ipc import event_loop


def test_the_work_per_rank_does_not_grow_with_the_job(monkeypatch):
    def visits_per_rank(ranks):
        """Each rank sends a message, and the condition looks at all ranks, in simulated time."""
        heard = visits = 0

        def hear():
            nonlocal heard
            heard += 1
            clock.monotonic.return_value += 2e-4

        def all_heard():
            nonlocal visits
            visits += ranks
            clock.monotonic.return_value += ranks * 1e-6
            return heard >= ranks

        loop = event_loop.EventLoop()
        with open(os.devnull) as always_ready:
            loop.watch(always_ready.fileno(), hear)
            loop.run_until(all_heard, 60)
        assert heard >= ranks
        return visits / ranks

    monkeypatch.setattr(event_loop, "time", clock := mock.Mock(**{"monotonic.return_value": 0.0}))
    assert visits_per_rank(2000) <= visits_per_rank(200) < 20
