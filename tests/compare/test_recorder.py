"""What `dpl-run --compare` finds in real runs, and what it lets pass."""

from functools import partial

import pytest
import torch

import dpl
from dpl_launcher.errors import LaunchError
from support import ported_scripts as scripts
from support.compared import compare
from support.habits import HABITS, REFUSED_WITH_SHARDS
from support.ported_scripts import train

ON_CPUS = pytest.mark.uses_jobs("3-shm", "1")
PRECISIONS = pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "bfloat16"])


WRONG = {
    "dice": (partial(train, scripts.dice), "step 1 of AdamW", "4 of 4 gradients", "no mean of"),
    "mining": (partial(train, scripts.hardest_half), "step 1 of", "hardest samples"),
    "factor": (partial(train, scripts.divided_by_the_ranks, max_grad_norm=1e-3), "are 1/3 of"),
    "plain loader": (partial(train, load=scripts.plain_loader), "Every rank trains on the whole"),
    "sampler": (
        partial(train, load=scripts.shares_by_sampler),
        "had 42 in this step",
        "process had 14",
    ),
    "hook": (partial(train, make=scripts.with_a_clipping_hook), "1 of 4", "after 0.weight agree"),
}
RIGHT = {
    "unseeded": train,
    "gathered dice": scripts.gathered_dice,
    "noise": partial(train, scripts.noisy_loss, shard=True),
    "dropout": partial(train, make=scripts.Sequences),
    "batch norm": partial(train, make=scripts.deep_with_batch_norm),
    "microbatches": scripts.texts_in_microbatches,
    "fsdp": partial(scripts.texts_in_microbatches, fsdp=True),
}


def assert_finds(result, *phrases):
    status, text = result
    assert status == 1
    assert [phrase for phrase in phrases if phrase not in text] == []


@ON_CPUS
@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("dtype", [None, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_it_finds_and_explains(jobs, name, dtype):
    script, *phrases = WRONG[name]
    assert_finds(compare(jobs, partial(script, dtype=dtype)), *phrases)


@ON_CPUS
@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "phrases"),
    [
        (scripts.clipping_hides_a_factor, ["before clipping", "off by 200%", "are 3 times"]),
        (scripts.wrong_from_the_third_step, ["step 3 of AdamW"]),
        (scripts.weight_decay_by_hand, ["1 of 4 updates", "0.weight"]),
        (
            partial(train, make=scripts.deep_with_batch_norm, batch_norm="local"),
            ["the buffers differ too"],
        ),
        (lambda: train(lambda model, x, y: (model(x) - y).square().sum()), ["about 1/3 of"]),
        (lambda: train(lr=0.01 * dpl.size()), ["lr of parameter group 0 off by 200%"]),
        (
            lambda: train(make=lambda: scripts.classifier(scripts.Counting())),
            ["1 of 1 buffers: 1.seen off by 64%"],
        ),
        (
            lambda: train(load=lambda data, size, **_: dpl.DataLoader(data, size * dpl.size())),
            ["had 42 in this step"],
        ),
        (
            lambda: train(lambda model, x, y: scripts.mean_loss(model, x - x.mean(0), y)),
            ["input differs"],
        ),
    ],
)
def test_it_finds_what_is_not_in_the_first_gradients(jobs, script, phrases):
    assert_finds(compare(jobs, script), *phrases)


@ON_CPUS
@pytest.mark.slow
@PRECISIONS
@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(jobs, name, dtype):
    status, text = compare(jobs, partial(RIGHT[name], dtype=dtype))
    assert status == 0
    assert f"3 steps in {'bfloat16' if dtype else 'float32'}" in text


@ON_CPUS
@pytest.mark.slow
def test_one_process_takes_all_ranks_batches_where_the_size_is_per_rank(jobs):
    def by_lists(dataset, *_, **__):
        lists = [list(range(begin, begin + 3 + begin % 2)) for begin in range(0, 55, 5)]
        return dpl.DataLoader(dataset, batch_sampler=lists, scaling="weak")

    for load in partial(dpl.DataLoader, scaling="weak"), by_lists:
        assert compare(jobs, partial(train, load=load))[0] == 0


@ON_CPUS
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_augmentation_is_no_difference_and_hides_none(jobs, workers):
    load = partial(scripts.augmenting_loader, num_workers=workers)
    assert compare(jobs, partial(train, scripts.noisy_loss, load=load))[0] == 0
    assert_finds(compare(jobs, partial(train, scripts.dice, load=load)), "no mean of")


@ON_CPUS
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.release] * n.startswith("compiled")) for n in HABITS],
)
@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.release)])
def test_no_false_alarm_on_a_habit(jobs, name, shard):
    script = partial(scripts.habit, name, shard=shard and name not in REFUSED_WITH_SHARDS)
    if name == "gradients_are_whole_after_backward_and_can_be_kept":
        with pytest.raises(LaunchError, match="made no step"):
            compare(jobs, script)
    else:
        assert compare(jobs, script)[0] == 0


@ON_CPUS
@pytest.mark.slow
def test_it_says_when_it_cannot_tell(jobs):
    with pytest.raises(LaunchError, match="so do those of two runs of one process"):
        compare(jobs, scripts.never_the_same)
    with pytest.raises(LaunchError, match=r"SGD that steps at .*scripts.py:\d+ is not wrapped"):
        compare(jobs, scripts.unwrapped)
    with pytest.raises(LaunchError, match="all gradients are zero"):
        compare(jobs, partial(train, lambda *batch: scripts.mean_loss(*batch) * 0))


@pytest.mark.slow
@pytest.mark.real_gpus
@pytest.mark.uses_jobs("2-gpu", "1-gpu")
@PRECISIONS
def test_on_gpus(jobs, dtype):
    on_gpus = partial(compare, jobs, setups=("2-gpu", "1-gpu"))
    for name in "noise", "fsdp":
        assert on_gpus(partial(RIGHT[name], dtype=dtype))[0] == 0
    assert_finds(on_gpus(partial(train, scripts.dice, dtype=dtype)), "no mean of")
