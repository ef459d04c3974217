"""A loss with a term for each sample is a mean over the samples, whatever each term is over."""

import functools

import pytest
import torch
from torch.nn import functional as F

from support.loops import strict
from support.losses import IN_PARTS, script, tokens
from support.oracle import assert_trains_as_one
from support.ranks import on_ranks


def each_with_its_count(out, y):
    y = torch.cat([y[:, :1].clamp(min=0), y[:, 1:]], 1)
    return [F.cross_entropy(a, b) for a, b in zip(out, y, strict=True)]


OVER_SAMPLES = {
    "divided": lambda terms: sum(terms) / len(terms),
    "each divided": lambda terms: sum(term / len(terms) for term in terms),
    "multiplied": lambda terms: torch.stack(terms).sum() * (1 / len(terms)),
    "stacked": lambda terms: torch.stack(terms).mean(),
    "weighted": lambda terms: torch.stack(terms) @ terms[0].new_full([len(terms)], 1 / len(terms)),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("size", [3, 6, 7, 12])
@pytest.mark.parametrize("name", OVER_SAMPLES)
def test_a_loop_over_the_samples_counts_each_alike(name, size, in_parts):
    def loss(out, y):
        return OVER_SAMPLES[name](each_with_its_count(out, y))

    strict()
    loader = IN_PARTS if in_parts else None
    assert_trains_as_one(functools.partial(script, loss=loss, size=size, loader=loader))


@on_ranks("3-shm")
@pytest.mark.parametrize("size", [3, 6, 7, 12])
def test_a_loop_over_stacked_heads_counts_the_labels(size):
    def loss(out, y):
        return sum(tokens(head, y) for head in torch.stack([out, 2 * out])) / 2

    strict()
    assert_trains_as_one(functools.partial(script, loss=loss, size=size))


@on_ranks("3-shm")
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_an_rnns_last_layer_is_no_sample(layers):
    def loss(out, y):
        last = out[:, :layers].transpose(0, 1)[-1]
        return F.cross_entropy(last, y[:, 0]) + F.cross_entropy(2 * last, y[:, 0])

    strict()
    for size in 3, 7:
        assert_trains_as_one(functools.partial(script, loss=loss, size=size))


@on_ranks("3-shm")
@pytest.mark.parametrize("size", [3, 7])
def test_a_function_of_each_samples_masked_mean_matches(size):
    def loss(out, y):
        labels = torch.cat([y[:, :1].clamp(min=0), y[:, 1:]], 1)
        terms = [tokens(a[None], b[None]) for a, b in zip(out, labels, strict=True)]
        return sum(term.tanh() for term in terms) / len(y)

    strict()
    assert_trains_as_one(functools.partial(script, loss=loss, size=size))


@on_ranks("3-shm")
def test_a_loop_over_the_samples_parts_of_a_packed_tensor():
    def loss(out, y):
        kept = (y >= 0) | (torch.arange(4) != 1)
        parts = out[kept].split(kept.sum(1).tolist())
        return sum(F.mse_loss(part, torch.ones_like(part)) for part in parts) / len(y)

    strict()
    assert_trains_as_one(functools.partial(script, loss=loss, size=6))
