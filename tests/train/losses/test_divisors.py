"""A sum counts as all that divides it, so a constant among its divisors changes nothing."""

import functools

import pytest
import torch
from torch.nn import functional as F

from support.loops import strict
from support.losses import IN_PARTS, each_samples, masked_mean, script, summed, tokens
from support.oracle import assert_trains_as_one, case
from support.ranks import on_ranks


def weighted(terms):
    weights = terms.new_tensor([1, 0.5, 2])[: terms.shape[-1]]
    return (terms * weights).sum() / weights.sum()


def over_valid_samples(terms, y):
    valid = y[:, 0] != 1
    return (torch.stack(terms) * (1 + valid)).sum() / (1 + valid).sum()


def each_masked(out, y):
    return [masked_mean(a, b.clamp(min=-1) + (b[0] < 0)) for a, b in zip(out, y, strict=True)]


def two(out):
    return out.new_tensor(2.0)


LOSSES = {
    "weighted channels": lambda out, y: weighted(out.square().mean((0, 1))),
    "weighted tasks": lambda out, y: weighted(torch.stack([tokens(out, y), masked_mean(out, y)])),
    "a masked mean over a tensor": lambda out, y: masked_mean(out, y) / two(out),
    "two masked means over a tensor": lambda out, y: (
        (masked_mean(out, y) + masked_mean(2 * out, y)) / two(out)
    ),
    "the rows, then a tensor": lambda out, y: summed(out, y) / len(y) / two(out),
    "a tensor, then the rows": lambda out, y: summed(out, y) / two(out) / len(y),
    "a tensor, then a count": lambda out, y: (
        tokens(out, y, reduction="sum") / two(out) / (y >= 0).sum()
    ),
    "a number, then a count": lambda out, y: tokens(out, y, reduction="sum") / 3 / (y >= 0).sum(),
    "a count that is kept above 0": lambda out, y: (
        tokens(out, y, reduction="sum") / (y >= 0).sum().double().clamp(min=1e-9)
    ),
    "a count, then the accumulation": lambda out, y: masked_mean(out, y) / 2,
    "a selection over 2, then the rows": lambda out, y: summed(out[y >= 0], y) / 2 / len(y),
    "a mean of channels, then a count": lambda out, y: (
        (out.square().mean(-1) * (y >= 0)).sum() / (y >= 0).sum()
    ),
    "stacked sums over a count": lambda out, y: (
        torch.stack(
            [F.cross_entropy(out[:, step], y[:, step], reduction="sum") for step in range(4)]
        ).sum()
        / (y >= 0).sum()
    ),
    "each sample's count, then a count of samples": lambda out, y: (
        (out.square().sum(-1) * (y < 1)).sum(1).div((y < 1).sum(1) + 1).sum()
        / out.new_tensor(len(y))
    ),
    "chosen channels": lambda out, y: out.square().mean((0, 1))[[0, 2]].mean(),
    "two weighted channels": lambda out, y: weighted(out.square().mean((0, 1)) + out.mean((0, 1))),
    "a reshaped sum": lambda out, y: tokens(out, y, reduction="sum").view(1) / (y >= 0).sum(),
    "all anchors over the positive ones": lambda out, y: summed(out, y) / (y >= 0).sum(),
    "a division that is undone": lambda out, y: (
        tokens(out, y, reduction="sum") / len(y) * len(y) / (y >= 0).sum()
    ),
    "the means of the samples' beginnings over a count": lambda out, y: over_valid_samples(
        [F.mse_loss(a[:3], torch.ones_like(a[:3])) for a in out], y
    ),
    "the samples' means over a count": lambda out, y: over_valid_samples(each_samples(out, y), y),
    "the samples' masked means over a count": lambda out, y: (
        sum(each_masked(out, y)) / out.new_tensor(len(y))
    ),
}


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize("loader", [None, IN_PARTS], ids=["whole", "in parts"])
@pytest.mark.parametrize("size", [3, 6, 7])
def test_losses_with_several_divisors_match(size, loader):
    strict()
    for name, loss in LOSSES.items():
        with case(name):
            assert_trains_as_one(functools.partial(script, loss=loss, size=size, loader=loader))
