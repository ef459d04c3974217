"""Loops that mix the habits at random, from fixed seeds, give the weights of one process."""

import contextlib
import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.oracle import assert_trains_as_one, case
from support.ranks import on_ranks

EXPERTS = 3
ZEROINGS = "to None", "in place", "never", "by half", "own buffer"


class Routed(nn.Module):
    """Each sample names its expert, so a rank uses only the parameters that its share needs."""

    def __init__(self):
        super().__init__()
        self.head, self.tail = (nn.Parameter(torch.randn(n)) for n in (1, 5))
        self.first, self.last = nn.Linear(6, 7), nn.Linear(7, 3)
        self.experts = nn.ModuleList(nn.Linear(7, 7) for _ in range(EXPERTS))
        self.double()

    def forward(self, x, routes, recomputes):
        total = 0
        for route in sorted(set(routes)):
            rows = torch.stack([row for row, own in zip(x, routes, strict=True) if own == route])
            hidden = self.first(rows * torch.cat([self.head, self.tail]) if route else rows).tanh()
            expert = self.experts[route]
            hidden = (
                checkpoint(expert, hidden, use_reentrant=True) if recomputes else expert(hidden)
            )
            total = total + self.last(self.experts[0](hidden.tanh())).square().sum()
        return total / len(routes)


def in_own_buffer(parameters, device):
    sizes = [parameter.numel() for parameter in parameters]
    buffer = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
    for parameter, part in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter).data
    return buffer


def script(run, seed):
    chance = random.Random(seed)
    model = run.build(Routed)
    parameters = list(model.parameters())
    options = {"shard": chance.random() < 0.3, "max_grad_norm": chance.choice([None, 0.3])}
    optimizers = [
        run.wrap(torch.optim.SGD(part, 0.1, momentum=0.5), model, **options)
        for part in chance.choice([[parameters], [parameters[::2], parameters[1::2]]])
    ]
    zeroing, recomputes = ZEROINGS[seed % len(ZEROINGS)], chance.random() < 0.3
    buffer = in_own_buffer(parameters, run.device) if zeroing == "own buffer" else None

    def make_pass(is_local):
        counts = [chance.choice([0, 1, 2, 3, 3]) for _ in range(run.ranks)]
        counts[0] += not any(counts)
        routes = torch.tensor([chance.randrange(EXPERTS) for _ in range(sum(counts))])
        x, routes = run.batch(counts), run.take(routes, counts).tolist()
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers if is_local else ():
                stack.enter_context(run.no_sync(optimizer))
            if routes:
                model(x, routes, recomputes).backward()

    for _ in range(5):
        if buffer is not None:
            buffer.zero_()
        elif zeroing == "by half":
            for gradient in [p.grad for p in parameters if p.grad is not None]:
                gradient.data.mul_(0.5)
        elif zeroing != "never":
            model.zero_grad(set_to_none=zeroing == "to None")
        for left in reversed(range(chance.randint(1, 3))):
            make_pass(is_local=left and chance.random() < 0.7)
        for optimizer in optimizers:
            optimizer.step()
    return model


@pytest.mark.slow
@on_ranks("3-shm", "2-mpi", slow=["3-sim"])
def test_loops_that_mix_the_habits():
    for seed in range(2 * len(ZEROINGS)):
        with case(seed):
            assert_trains_as_one(functools.partial(script, seed=seed))
