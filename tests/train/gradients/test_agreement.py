"""What the ranks decide to reduce, and with what shares, without any process."""

import random

import pytest

from dpl import MismatchError
from dpl.train.gradients.agreement import CONTIGUOUS, GradState, RankWeight, Sparse, decide, shares

RANKS = [4, 7, 9]


def state(*layout, fingerprint=1, local=False, stale=()):
    return GradState(layout, fingerprint, local, stale, has_earlier=local)


def weighing(*weights, total=None):
    """None stands for a rank that made no pass. Its weight of an earlier pass must not count."""
    return [RankWeight(5, 99, absent=True) if w is None else RankWeight(w, total) for w in weights]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ((1, 0, 3), [0.25, 0, 0.75]),
        ((1, None, 3), [0.25, 0, 0.75]),
        ((0, None, 0), [0.5, 0, 0.5]),
    ],
)
def test_shares_follow_the_weights_of_the_ranks_that_made_the_pass(weights, expected):
    assert shares(weighing(*weights), RANKS) == expected


def test_an_announced_total_is_used_to_the_bit():
    assert 0.1 + 0.2 != 0.3
    assert shares(weighing(0.1, 0.2, 0, total=0.3), RANKS) == [0.1 / 0.3, 0.2 / 0.3, 0]


def test_a_skipped_pass_is_blamed_if_its_weight_is_missed():
    with pytest.raises(MismatchError, match="rank 7: made no backward pass") as caught:
        shares(weighing(2, None, 2, total=6), RANKS)
    assert caught.value.ranks == (7,) and "dpl.join()" in str(caught.value)


def test_weights_that_miss_the_total_by_a_little_are_refused():
    with pytest.raises(MismatchError, match=r"(?s)do not add up.*same dataset"):
        shares(weighing(100_000, 100_000, 100_001, total=300_000), RANKS)


def test_the_rank_with_another_batch_is_blamed():
    with pytest.raises(MismatchError, match="rank 4: no batch of a loader") as caught:
        shares([RankWeight(1, 3, batch=name) for name in ("", "b", "b")], RANKS)
    assert caught.value.ranks == (4,)


@pytest.mark.parametrize(
    ("storages", "common"),
    [
        ((None, None, None), None),
        ((None, Sparse(1), Sparse(1)), Sparse(1)),
        (((1, 4), None, (1, 4)), (1, 4)),
        (((1, 4), (4, 1), None), CONTIGUOUS),
        ((Sparse(1), CONTIGUOUS, None), CONTIGUOUS),
    ],
)
def test_a_storage_is_kept_only_if_all_that_have_one_agree(storages, common):
    assert decide(list(map(state, storages)), [0.5, 0.25, 0.25], RANKS, 0).layout == (common,)


def test_gradients_of_a_rank_without_a_share_do_not_count():
    states = [state(Sparse(1), None), state(CONTIGUOUS, CONTIGUOUS), state(Sparse(1), None)]
    assert decide(states, [0.5, 0, 0.5], RANKS, 1) == ((Sparse(1), None), 0, frozenset(), 0, True)


def test_a_bucket_that_is_stale_anywhere_is_stale_everywhere():
    states = [state(stale=(0,)), state(), state(stale=(0, 2))]
    assert [decide(states, [1, 0, 0], RANKS, me).stale for me in range(3)] == [{0, 2}] * 3


def test_other_parameters_are_refused():
    states = [state(None), state(None), state(None, fingerprint=2)]
    with pytest.raises(MismatchError, match="differ between ranks") as caught:
        decide(states, [1, 0, 0], RANKS, 0)
    assert caught.value.ranks == (9,)


def test_the_gradient_of_earlier_passes_counts_once_whoever_used_no_sync():
    draw = random.Random(0)
    for _ in range(200):
        ranks = range(draw.randint(1, 6))
        states = [state(local=draw.random() < 0.5) for _ in ranks]
        of_pass = shares(weighing(*(draw.randint(0, 4) for _ in ranks)), ranks)
        decisions = [decide(states, of_pass, ranks, me) for me in ranks]
        assert sum(d.share * (1 - d.correction) for d in decisions) == pytest.approx(1)
        for own, share, decision in zip(states, of_pass, decisions, strict=True):
            assert decision.share == (1 / len(ranks) if own.local else share)
            assert own.local or not decision.correction
            assert (decision.stale is None) == any(d.correction for d in decisions)
