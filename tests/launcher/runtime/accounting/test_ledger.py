import pytest

from dpl_launcher.runtime.accounting import ledger as ledgers
from dpl_launcher.runtime.accounting.ledger import (
    COLLECTIVE,
    LOADING,
    TRANSFER,
    UPDATE,
    Ledger,
    Totals,
)


class Script:
    """Keeps a ledger by a clock that only it moves."""

    def __init__(self):
        self.now, self.ledger = 1000.0, Ledger()

    def spend(self, seconds, change=0):
        self.ledger.enter(change)
        self.now += seconds
        self.ledger.enter(-change)

    def steps(self, count, seconds, change=0):
        for _ in range(count):
            self.spend(seconds, change)
            self.ledger.count_step()


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(ledgers, "monotonic", lambda: script.now)
    assert script.ledger.read() is None
    script.ledger.open(False)
    return script


def test_a_transfer_in_the_background_counts_only_while_the_script_is_blocked(script):
    changes = [TRANSFER, COLLECTIVE, -TRANSFER, TRANSFER, -TRANSFER - COLLECTIVE, UPDATE, LOADING]
    for number, change in enumerate(changes):
        script.ledger.enter(change)
        script.now += 1 << number
    reading = script.ledger.read()
    assert reading.whole == Totals(1 + 16, loading=64, update=32, communication=2 + 8, waiting=4)
    assert (reading.account, reading.seconds_in_account) == ("loading", 64)


def test_start_up_and_what_follows_the_last_step_are_left_out(script):
    script.steps(1, 100)
    script.steps(2, 3, UPDATE)
    script.spend(400)
    reading = script.ledger.read()
    assert (reading.steps, reading.whole) == (3, Totals(update=6, steps=2))


def test_the_recent_period_forgets_earlier_steps(script):
    script.steps(100, 1, LOADING)
    script.steps(24, 0.5)
    script.spend(0.25, COLLECTIVE)
    recent = script.ledger.read().recent
    assert recent == Totals(recent.steps / 2, steps=recent.steps) and 5 <= recent.seconds <= 10


@pytest.mark.parametrize(("step", "usual", "overdue"), [(0.125, 4, 6), (60, 170, 190)])
def test_once_a_step_is_overdue_the_recent_period_is_the_time_since(script, step, usual, overdue):
    script.steps(5, step)
    script.ledger.enter(COLLECTIVE)
    script.now += usual
    assert script.ledger.read().recent.waiting == 0
    script.now += overdue - usual
    assert script.ledger.read().recent == Totals(waiting=overdue)


def test_a_forked_worker_does_not_write_to_its_ranks_ledger(local):
    program = """
        import os
        from dpl_launcher.runtime.accounting.ledger import ledger
        ledger.open(False)
        if os.fork() == 0:
            ledger.count_step()
            os._exit(0)
        os.wait()
        ledger.count_step()
    """
    titles, row = local.run("--summary", local.write("a.py", program)).err.splitlines()[1:]
    assert dict(zip(titles.split(), row.split(), strict=False))["steps"] == "1"
