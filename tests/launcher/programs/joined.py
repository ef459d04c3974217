"""Trains as a rank of whatever job it is in, and checks the weights against one process's."""

import os
import sys

import torch

import dpl


def weights_after(steps, on_ranks, checkpoint=None, before_step=lambda step: None):
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(5, 2).double(), *torch.randn(7, 7).double().split(5, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    first = 0
    if on_ranks:
        optimizer = dpl.DistributedOptimizer(optimizer, model)
        x, y = x[dpl.rank() :: dpl.size()], y[dpl.rank() :: dpl.size()]
    if checkpoint and os.path.exists(checkpoint):
        first = dpl.load(checkpoint, model=model, optimizer=optimizer)["step"]
    for step in range(first, steps):
        before_step(step)
        if on_ranks:
            dpl.set_weight(len(x))
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
        if checkpoint:
            dpl.save(checkpoint, model=model, optimizer=optimizer, step=step + 1)
    return model.weight


def train(**options):
    expected = weights_after(4, on_ranks=False)
    torch.testing.assert_close(weights_after(4, on_ranks=True, **options), expected)
    network = "mpi" if "mpi4py" in sys.modules else "no mpi"
    place = f"{dpl.rank()}/{dpl.size()} local {dpl.local_rank()}/{dpl.local_size()}"
    os.write(1, f"trained {place} {network}\n".encode())


if __name__ == "__main__":
    dpl.init()
    train()
