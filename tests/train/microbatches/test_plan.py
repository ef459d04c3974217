import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpl.train.microbatches import plan
from dpl.train.microbatches.plan import Limits

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
lengths_of_batches = st.lists(st.integers(0, 9) | st.integers(0, 600), min_size=1, max_size=40)
speeds_of_ranks = st.lists(st.just(1.0), min_size=1, max_size=9) | st.lists(
    st.floats(0.01, 10), min_size=1, max_size=9
)
limits_of_loaders = st.builds(
    Limits,
    st.none() | st.integers(1, 8),
    st.none() | st.integers(600, 3000),
    st.sampled_from([0.0, 7.0, 100.0, 2048.0]),
    st.just(1),
)


def whole_plan(lengths, ranks, limits):
    """The lengths in each microbatch of each rank."""
    speeds = [1] * ranks if isinstance(ranks, int) else ranks
    shares = [lengths[hand] for hand in plan.deal(lengths, speeds, limits)]
    return [np.split(each, np.cumsum(plan.cut(each, limits)))[:-1] for each in shares]


def fits(part, limits):
    return len(part) <= (limits.samples or np.inf) and (
        len(part) * max(part) <= (limits.tokens or np.inf)
    )


def cost(parts, limits):
    return sum(limits.pass_cost + len(part) * plan.cost_of(part).max() for part in parts)


def least_cost(ordered, limits):
    best = [0]
    for end in range(1, len(ordered) + 1):
        runs = [(start, ordered[start:end]) for start in range(end)]
        best.append(min(best[i] + cost([run], limits) for i, run in runs if fits(run, limits)))
    return best[-1]


@seeded
@given(lengths_of_batches, speeds_of_ranks, limits_of_loaders, st.sampled_from([1, 1, 2, 3]))
def test_every_sample_goes_once_within_the_limits(lengths, speeds, limits, unit):
    lengths = np.array(lengths)
    limits = Limits(*(most and most * unit for most in limits[:2]), limits.pass_cost, unit)
    hands = plan.deal(lengths, speeds, limits)
    assert len(hands) == len(speeds)
    assert sorted(np.concatenate(hands)) == list(range(len(lengths)))
    assert sum(len(hand) > 0 for hand in hands) == min(len(speeds), -(-len(lengths) // unit))
    assert all(map(np.array_equal, hands, plan.deal(lengths.copy(), speeds, limits)))
    planned = whole_plan(lengths, speeds, limits)
    for hand, parts in zip(hands, planned, strict=True):
        assert sum(map(len, parts)) == len(hand)
        assert all(fits(part, limits) for part in parts)
    odd = [part for parts in planned for part in parts if len(part) % unit]
    assert len(odd) == (len(lengths) % unit > 0)


@seeded
@given(lengths_of_batches, limits_of_loaders)
def test_the_cut_is_the_cheapest(lengths, limits):
    ordered = np.sort(lengths)[::-1]
    (parts,) = whole_plan(ordered, 1, limits)
    assert cost(parts, limits) == pytest.approx(least_cost(ordered, limits))


@pytest.mark.parametrize(
    ("samples", "ranks", "slack"), [(32, 2, 1.1), (256, 8, 1.05), (4096, 256, 1.1)]
)
def test_the_slowest_rank_is_near_an_equal_part_of_the_least_cost(samples, ranks, slack):
    limits = Limits(None, 4096, 100.0)
    for seed in range(3):
        lengths = np.random.default_rng(seed).lognormal(4.8, 0.8, samples).clip(1, 512).astype(int)
        (alone,) = whole_plan(lengths, 1, limits)
        slowest = max(cost(parts, limits) for parts in whole_plan(lengths, ranks, limits))
        assert slowest <= slack * cost(alone, limits) / ranks


def test_equal_lengths_are_split_evenly_and_cut_only_by_the_limits():
    for limits, passes in (Limits(None, None, 100.0), 1), (Limits(None, 250, 100.0), 4):
        for parts in whole_plan(np.full(64, 50), 4, limits):
            assert (len(parts), sum(map(len, parts))) == (passes, 16)


def test_a_dear_pass_is_not_spent_on_a_little_padding():
    lengths = np.array([300, 290, 40, 30])
    assert plan.cut(lengths, Limits(pass_cost=100.0)) == [2, 2]
    assert plan.cut(lengths, Limits(pass_cost=2048.0)) == [4]


def test_a_long_sample_costs_more_than_its_tokens_in_short_ones():
    hands = plan.deal(np.array([8192, *[1024] * 16]), [1, 1], Limits(pass_cost=100.0))
    assert list(map(len, hands)) == [1, 16]
