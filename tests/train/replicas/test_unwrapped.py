"""A script that forgot to wrap an optimizer is told, and one that needs no wrapping is not."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

import dpl
from support.oracle import Together, mean_loss, mlp, prepared
from support.ranks import on_ranks
from support.told import warned_once


def shares():
    return dpl.DataLoader(torch.arange(216.0).double().sin().view(36, 6), 9)


def fit(model, batches, before_step=lambda: None):
    optimizer = SGD(model.parameters(), lr=0.1)
    for x in batches:
        optimizer.zero_grad()
        loss = mean_loss(model, x)
        loss.backward()
        dpl.average(loss)
        before_step()
        optimizer.step()


@on_ranks("3-shm")
def test_training_on_shares_with_nothing_wrapped():
    with warned_once("SGD that steps at .* is not wrapped.*DistributedOptimizer.*dpl.local"):
        fit(mlp(), shares())
    with pytest.raises(dpl.DplError, match=r"test_unwrapped.py:\d+: the SGD that steps at"):
        fit(mlp(), shares())


@on_ranks("3-shm")
def test_a_reduction_by_hand_that_leaves_one_parameter_out():
    model = mlp()
    *reduced, _ = model.parameters()
    with warned_once("SGD that steps at .* is not wrapped"):
        fit(model, shares(), lambda: [dpl.allreduce(p.grad, "mean") for p in reduced])


@on_ranks("3-shm")
def test_one_rank_may_train_a_probe_beside_a_wrapped_optimizer():
    model, optimizer = prepared(Together({}))
    probe = mlp()
    alone = SGD(probe.parameters())
    for x in shares():
        mean_loss(model, x).backward()
        optimizer.step()
        if dpl.rank() == 0:
            mean_loss(probe, x).backward()
            alone.step()
    dpl.barrier()


@on_ranks("3-shm")
def test_a_second_model_beside_a_wrapped_one():
    run, critic = Together({}), mlp(3, 1)
    model, optimizer = prepared(run)
    forgotten = SGD(critic.parameters(), lr=0.1)
    with warned_once("the SGD that steps at .*test_unwrapped.py.* is not wrapped"):
        for _ in range(9):
            critic(model(run.batch())).mean().backward()
            optimizer.step()
            forgotten.step()


@on_ranks("3-shm")
def test_what_needs_no_wrapping():
    fit(dpl.local(mlp()), shares())
    fit(mlp(), torch.randn(3, 4, 6).double())  # each rank on data of its own, as in a sweep
    by_hand = mlp()
    fit(by_hand, shares(), lambda: [dpl.allreduce(p.grad, "mean") for p in by_hand.parameters()])
    for x in shares():
        noise = nn.Parameter(torch.zeros_like(x))
        attack = SGD([noise], maximize=True)
        for _ in range(3):
            (x + noise).sin().sum().backward()
            attack.step()
