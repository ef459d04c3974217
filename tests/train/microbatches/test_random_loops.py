"""Loops over microbatches that mix the habits at random, from fixed seeds, train as one process."""

import contextlib
import functools
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import dpl
from support.oracle import assert_trains_as_one, case
from support.ranks import on_ranks

BATCHES = 9


class Net(nn.Module):
    """Only some samples use `extra`, so a microbatch may leave its bucket empty."""

    def __init__(self):
        super().__init__()
        self.first, self.middle = nn.Linear(6, 7), nn.Linear(7, 7)
        self.last, self.extra = nn.Linear(7, 3), nn.Linear(3, 3)
        self.double()

    def forward(self, x, uses_extra, recomputes, fails):
        hidden = self.first(x).tanh()
        if fails:
            hidden.register_hook(run_out_of_memory)
        middle = self.middle
        hidden = checkpoint(middle, hidden, use_reentrant=True) if recomputes else middle(hidden)
        out = self.last(hidden.tanh())
        return out + self.extra(out) * uses_extra[:, None] if uses_extra.any() else out


def run_out_of_memory(_):
    raise torch.OutOfMemoryError


def samples_for(run, chance, size):
    """Each batch's first sample has a label and uses all layers. The last batch may be short."""
    count = size * (BATCHES - 1) + chance.choice([1, size - 1, size])
    labels, uses_extra = run.whole(count, 3).cpu().argmax(1), torch.ones(count)
    unlabelled, skipping = chance.choice([0, 0.2, 0.6]), chance.choice([0, 0.7])
    for place in (place for place in range(count) if place % size):
        if chance.random() < unlabelled:
            labels[place] = -100
        uses_extra[place] = place < 4 * size or chance.random() >= skipping
    return TensorDataset(run.whole(count, 6).cpu(), labels, uses_extra)


def script(run, seed):
    chance, own_chance = random.Random(seed), random.Random(f"{seed} {dpl.rank()}")
    model = run.build(Net)
    parameters = list(model.parameters())
    options = {"shard": chance.random() < 0.2, "max_grad_norm": chance.choice([None, 0.3])}
    optimizers = [
        run.wrap(torch.optim.SGD(part, 0.1, momentum=0.5), model, **options)
        for part in chance.choice([[parameters], [parameters[::2], parameters[1::2]]])
    ]
    size, recomputes, retries = chance.choice([3, 8, 12]), chance.random() < 0.3, seed % 2
    samples = samples_for(run, chance, size)
    cutting = {
        "microbatch_size": chance.choice([1, 2, 3, 12]),
        "weight_fn": chance.choice([None, lambda part: (part[1] != -100).sum()]),
    }
    if run.alone:
        loader = [[samples[start : start + size]] for start in range(0, len(samples), size)]
    else:
        loader = dpl.MicrobatchLoader(samples, size, **cutting)

    def loss_of(part):
        nonlocal until_failure
        until_failure -= 1
        x, y, uses_extra = (each.to(run.device) for each in part)
        return cross_entropy(model(x, uses_extra, recomputes, until_failure == 0), y)

    for number, batch in enumerate(loader, 1):
        until_failure = own_chance.randint(-4, 3) if retries and not run.alone else 0
        ending = "step" if number == BATCHES else chance.choice(["step"] * 3 + ["local", "reduced"])
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers if ending == "local" else ():
                stack.enter_context(run.no_sync(optimizer))
            if retries and not run.alone:
                batch.backward(loss_of)
            else:
                for part in batch:
                    loss_of(part).backward()
        if ending == "step":
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad(set_to_none=chance.random() < 0.7)
    return model


@pytest.mark.slow
@on_ranks("3-shm", "2-mpi", "2-gpu")
def test_loops_that_mix_the_habits():
    for seed in range(16):
        with case(seed):
            assert_trains_as_one(functools.partial(script, seed=seed))
