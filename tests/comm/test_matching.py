"""The verdict on a round, without any process."""

from dpl.comm.errors import name_ranks
from dpl.comm.matching import Declaration, Offer, judge
from dpl.comm.operation import Header

RANKS = (3, 5, 8)


def offering(*channels, awaited=None, **options):
    offers = [Offer(Header(c, c), site="train.py:7", awaited=c == awaited) for c in channels]
    return Declaration(offers, **options)


def test_what_all_offer_is_ready_in_the_first_ranks_order():
    verdict = judge([offering("a", "b", "c"), offering("c", "a"), offering("c", "b", "a")], RANKS)
    assert [channel for channel, _ in verdict.ready] == ["a", "c"]
    assert verdict.lacking == {"b": [1]}


def test_nothing_fails_while_some_rank_could_still_offer_more():
    waiting = offering("a", awaited="a")
    for other in (offering("b"), offering("b", awaited="b", certain=False)):
        assert judge([waiting, waiting, other], RANKS).fruitless


def test_a_standstill_fails_every_wait_and_names_global_ranks():
    waiting = offering("a", awaited="a")
    verdict = judge([waiting, offering("b", awaited="b"), waiting], RANKS)
    assert [(f.channel, f.culprits, who) for f, who in verdict.failed] == [
        ("a", (5,), [0, 2]),
        ("b", (5,), [1]),
    ]
    assert "ranks 3, 8: a() at train.py:7" in verdict.failed[0][0].message


def test_a_waiting_rank_stands_in_rather_than_fail():
    joined = offering("join", awaited="join", stands_in_for=frozenset("a"))
    verdict = judge([joined, offering("a", awaited="a"), joined], RANKS)
    assert verdict.to_serve == (Header("a", "a"), [0, 2]) and not verdict.failed


def test_runs_of_ranks_are_shortened():
    assert name_ranks([9, 0, 1, 4, 5, 6]) == "ranks 0, 1, 4-6, 9"
