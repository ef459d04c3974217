"""Under compiled autograd a traced graph calls dpl's hooks, with no node of autograd's running."""

import contextlib
from functools import partial

import pytest
import torch
from torch._dynamo import compiled_autograd

from support import loops, losses
from support.oracle import assert_trains_as_one, mean_loss, prepared
from support.ranks import on_ranks

pytestmark = pytest.mark.slow


def compiling_autograd():
    return compiled_autograd._enable(torch.compile(backend="eager"))


def compiled(run, **options):
    if run.alone:
        return losses.script(run, **options)
    loops.strict(compiling=True)
    with compiling_autograd():
        return losses.script(run, **options)


@on_ranks("2-shm")
def test_a_masked_mean_on_uneven_shares():
    assert_trains_as_one(partial(compiled, loss=losses.tokens))


@on_ranks("2-shm")
@pytest.mark.parametrize("size", [8, 7])
def test_local_passes_on_even_and_uneven_shares(size):
    loss = losses.LOSSES["a mean for each sample"]
    assert_trains_as_one(partial(compiled, loss=loss, local=True, size=size))


@on_ranks("2-shm", "2-mpi")
def test_backward_returns_with_the_whole_batchs_gradient():
    def script(run):
        model, optimizer = prepared(run)
        gradients = []
        for _ in range(3):
            optimizer.zero_grad()
            with contextlib.nullcontext() if run.alone else compiling_autograd():
                mean_loss(model, run.batch()).backward()
            gradients += [parameter.grad.clone() for parameter in model.parameters()]
            optimizer.step()
        return gradients

    assert_trains_as_one(script)
