"""What is learned from the ranks' times, and how well batches are then split, with no process."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpl.train.balance.pace import Pace, PassCost, Speeds
from dpl.train.loader.shares import divide
from dpl.train.microbatches import plan


def pace_of(speeds, most=math.inf):
    return Pace(tuple(speeds), (most,) * len(speeds))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 60), st.lists(st.floats(0.05, 5), min_size=1, max_size=6), st.integers(1, 4))
def test_no_move_of_a_sample_would_end_the_step_sooner(samples, speeds, unit):
    counts = divide(samples, len(speeds), unit, pace_of(speeds))
    units = [-(-count // unit) for count in counts]
    assert sum(counts) == samples
    assert sum(count % unit > 0 for count in counts) == (samples % unit > 0)
    assert sum(map(bool, counts)) == min(len(speeds), -(-samples // unit))
    if samples > unit * len(speeds):
        slowest = max(n / speed for n, speed in zip(units, speeds, strict=True) if n > 1)
        assert slowest <= min((n + 1) / speed for n, speed in zip(units, speeds, strict=True))
    ranks = len(speeds)
    assert divide(samples, ranks, unit, pace_of([1] * ranks)) == divide(samples, ranks, unit)


def test_a_share_stays_within_the_ranks_memory_while_another_rank_has_room():
    assert divide(30, 3, 1, Pace((8, 1, 1), (12, 99, 99))) == [12, 9, 9]
    assert divide(30, 3, 4, Pace((8, 1, 1), (15, 99, 99))) == [12, 12, 6]
    assert divide(30, 3, 1, Pace((8, 1, 1), (5, 5, 5))) == [10, 10, 10]


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_noise_slow_steps_and_costly_batches_hardly_move_the_shares(noise):
    generator, speeds, splits = np.random.default_rng(0), Speeds(2), []
    for step in range(1000):
        seconds = generator.lognormal(0, noise, 2) * generator.uniform(1, 3)
        seconds[0] *= 20 if step % 50 == 0 else 1  # as when rank 0 writes a file
        speeds.add(1 / seconds)
        splits.append(divide(64, 2, 1, pace_of(speeds.values))[0])
    assert np.count_nonzero(np.diff(splits)) <= 2 and max(abs(n - 32) for n in splits) <= 2


@pytest.mark.parametrize("with_lengths", [False, True])
def test_256_ranks_of_changing_speeds_come_near_the_ideal_split(with_lengths):
    generator, learned = np.random.default_rng(0), Speeds(256)
    true, limits = generator.choice([1, 0.7, 0.4], 256), plan.Limits(None, 4096, 100.0)
    for _ in range(3):
        true = np.where(generator.random(256) < 0.2, generator.uniform(0.4, 1, 256), true)
        for _ in range(40):
            learned.add(true * generator.lognormal(0, 0.01, 256))
        if with_lengths:
            lengths = generator.lognormal(4.8, 0.8, 16384).clip(1, 512).astype(int)
            hands = [lengths[each] for each in plan.deal(lengths, learned.values.tolist(), limits)]
            hands.append(np.sort(lengths)[::-1])  # all on one rank, which costs the least
            *costs, least = (plan.cost_of_cut(h, plan.cut(h, limits), 100) for h in hands)
        else:
            costs, least = divide(16384, 256, 1, pace_of(learned.values)), 16384
        assert max(costs / true) <= 1.05 * least / true.sum()


def test_the_cost_of_a_pass_is_found_despite_noise_and_a_change_of_speed():
    generator, cost = np.random.default_rng(0), PassCost()
    for number in range(100):
        tokens, slowness = generator.uniform(100, 2000), 1 + number // 70
        cost.add(tokens, (400 + tokens) * slowness * generator.lognormal(0, 0.03))
        assert number > 7 or not cost.value
    assert cost.value == pytest.approx(400, rel=0.1)


def test_passes_that_all_take_as_long_have_a_high_cost():
    cost = PassCost()
    for tokens in [100, 200] * 5:
        cost.add(tokens, 1)
    assert cost.value > 200
