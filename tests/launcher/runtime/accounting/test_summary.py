import pytest

from dpl_launcher.runtime.accounting.findings import Figures
from dpl_launcher.runtime.accounting.ledger import Reading, Totals
from dpl_launcher.runtime.accounting.summary import summarise


def summary(*periods, size=None, steps=100, **facts):
    """Each period is one rank's."""
    ranks = []
    for rank, period in enumerate(periods):
        period = period._replace(steps=steps)
        reading = Reading(steps + 1, period, period, "compute", 0, 0.97, 300 << 20, **facts)
        ranks.append(Figures(rank, f"n{rank // 2}", reading, period))
    return summarise(ranks, size or len(ranks))


def test_a_healthy_job_gets_just_the_table():
    first, second = Totals(5, 1, 1, 2, 1), Totals(6, 1, 1, 2, 0)
    assert summary(first, second).splitlines() == [
        "summary",
        "  rank  host  steps  steps/s  loading  compute  communication  waiting  CPU  peak memory",
        "     0    n0    101       10      10%      60%            20%      10%  97%      300 MiB",
        "     1    n0    101       10      10%      70%            20%       0%  97%      300 MiB",
    ]


def test_shares_and_padding_show_where_a_loader_has_counted_them():
    own = Totals(1, samples=3, batch_samples=4, tokens=90, padded_tokens=100)
    titles, first, second = map(str.split, summary(own, Totals(1)).splitlines()[1:])
    assert [row[8:10] for row in (titles, first, second)] == [
        ["share", "padding"],
        ["75%", "10%"],
        ["-", "-"],
    ]


@pytest.mark.parametrize(
    ("waits", "verdict"),
    [
        ([4, 0], "Rank 1 on n0 is a straggler: a typical rank waits 40%"),
        ([3, 3, 0, 0, 3], "Ranks 2-3 on n1 are stragglers: a typical rank waits 30%"),
        ([3, 3, 3], None),
        ([0, 0, 5], None),
    ],
)
def test_a_straggler_is_the_rank_that_does_not_wait(waits, verdict):
    text = summary(*[Totals(10 - wait, waiting=wait) for wait in waits])
    assert verdict in text if verdict else "straggler" not in text
    assert ("balance=True" in text) == bool(verdict)
    assert "too small" not in text


@pytest.mark.parametrize("facts", [{"balanced": True}, {"steps": 0}])
def test_balancing_is_no_advice_if_it_is_on_or_the_job_stands_still(facts):
    text = summary(Totals(6, waiting=4), Totals(10), **facts)
    assert "is a straggler" in text and "balance" not in text


def test_a_slow_loader_is_named_on_one_rank_and_on_all():
    text = summary(Totals(6, waiting=4), Totals(6, loading=4))
    assert "Rank 1 on n0 is a straggler" in text and "loading of data there" in text
    assert "starves" not in text and "balance" not in text
    text = summary(Totals(6, loading=4), Totals(6, loading=4))
    assert "starves the job: a typical rank waits for data 40%" in text
    assert "straggler" not in text


def test_a_model_is_too_small_when_most_of_a_step_cannot_shrink():
    text = summary(*[Totals(4, update=2, communication=4)] * 2)
    assert "too small" in text and "60% of a step" in text and "at most 1.25x" in text


def test_shared_cores_are_named():
    assert "more ranks than cores on n0" in summary(Totals(1, waiting=1), oversubscribed=True)


def test_no_steps_and_missing_ranks_lead_to_no_conclusion():
    _, _, row = summary(Totals(), steps=0).splitlines()
    assert row.split()[:5] == ["0", "n0", "1", "-", "0%"]
    assert len(summary(Totals(1, update=9), Totals(1, waiting=9), size=3).splitlines()) == 4
