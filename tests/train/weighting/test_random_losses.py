"""Losses that are put together at random, from fixed seeds, give the weights of one process."""

import functools
import random

import pytest
import torch
from torch.nn import functional as F
from torch.utils import data

import dpl
from support.loops import strict
from support.losses import LOSSES, samples
from support.oracle import assert_trains_as_one, case, mlp
from support.ranks import on_ranks

# These are means over the labels, so that microbatches can take any mix of them.
OVER_LABELS = ["ignore_index", "a sum over a count", "a mean of what a mask selects"]
OVER_LABELS += ["label smoothing", "l1_loss of selected rows", "kl_div of selected rows"]
OVER_LABELS += ["nanmean", "nan_to_num"]
TERMS = {name: LOSSES[name] for name in (*OVER_LABELS, "class weights", "a sum over the rows")}
TERMS |= {
    "a plain mean": lambda out, y: out.square().mean(),
    "a plain loss": lambda out, y: F.mse_loss(out, torch.ones_like(out)),
    "picked by label": lambda out, y: -out[torch.arange(len(y)), 0, y[:, 0].clamp(min=0)].mean(),
}


def in_a_vector(first, second):
    terms = first.new_zeros(2)
    terms[0], terms[1] = first, second
    return terms.mean()


OF_ONE = [
    lambda term: term.mean(),
    lambda term: term.sum(),
    lambda term: term[None].mean(),
    lambda term: term.view(1, 1).squeeze(),
    lambda term: 0.7 * term,
    lambda term: term / 5,
    lambda term: 1 - term,
    lambda term: term.clone(),
    lambda term: term * term.new_tensor(1.5),
]
OF_TWO = [
    lambda first, second: first + second,
    lambda first, second: first - 0.5 * second,
    lambda first, second: sum([first, second]) / 2,
    lambda first, second: torch.stack([first, second]).mean(),
    lambda first, second: torch.cat([first[None], second[None]]).sum(),
    lambda first, second: (torch.stack([first, second]) * first.new_tensor([1, 0.3])).sum(),
    in_a_vector,
]


def random_loss(chance, names, depth):
    if not depth:
        return TERMS[chance.choice(names)]
    combine, count = chance.choice([(chance.choice(OF_ONE), 1), (chance.choice(OF_TWO), 2)])
    parts = [random_loss(chance, names, chance.randrange(depth)) for _ in range(count)]
    return lambda out, y: combine(*(part(out, y) for part in parts))


def script(run, seed, in_parts):
    chance = random.Random(seed)
    loss = random_loss(chance, OVER_LABELS if in_parts else list(TERMS), depth=4)
    model, size = run.build(mlp), chance.choice([3, 6, 7, 11])
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model)
    if run.alone or not in_parts:
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), size)
        batches = ([batch] for batch in loader)
    else:
        batches = dpl.MicrobatchLoader(samples(run), size, microbatch_size=chance.choice([1, 2, 3]))
    for batch in batches:
        optimizer.zero_grad()
        for x, y in batch:
            loss(model(x), y).backward()
        optimizer.step()
    return model


@on_ranks("3-shm")
@pytest.mark.parametrize("in_parts", [False, True])
def test_random_losses_match(in_parts):
    strict()
    for seed in range(30):
        with case(seed):
            assert_trains_as_one(functools.partial(script, seed=seed, in_parts=in_parts))
