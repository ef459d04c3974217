"""loss_reduction="sum" scales a pass once, in stages too, or refuses it."""

import functools
import subprocess
import sys

import pytest
import torch
from torch.utils import data

import dpl
from support.hosts import DPL_RUN
from support.losses import samples
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks
from support.told import refused


def declared_sum(run, backward):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model, loss_reduction="sum")
    for x, _ in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
        optimizer.zero_grad()
        backward(model, x)
        optimizer.step()
    return model


def in_stages(model, x, cut):
    hidden = model[:cut](x)
    model[cut:](leaf := hidden.detach().requires_grad_()).square().sum().backward()
    hidden.backward(leaf.grad)


def in_three_stages(model, x):
    first = model[:1](x)
    second = model[1:3](first_cut := first.detach().requires_grad_())
    model[3:](second_cut := second.detach().requires_grad_()).square().sum().backward()
    second.backward(second_cut.grad)
    first.backward(first_cut.grad)


def cut_at_a_scalar(model, x):
    term = model(x).square().sum()
    (model(x).sum() + 2 * (leaf := term.detach().requires_grad_())).backward()
    term.backward(leaf.grad)


IN_STAGES = {
    "two": functools.partial(in_stages, cut=2),
    "three": in_three_stages,
    "scalar": cut_at_a_scalar,
}


@on_ranks("3-shm")
@pytest.mark.parametrize("name", IN_STAGES)
def test_a_declared_sum_in_stages(name):
    assert_trains_as_one(lambda run: declared_sum(run, IN_STAGES[name]))


def two_losses(model, x):
    torch.autograd.backward([model(x).sum(), model(x).square().sum()])


def from_rows(model, x):
    (out := model(x)).backward(torch.ones_like(out))


def a_stage_and_a_new_loss(model, x):
    hidden = model[:2](x)
    model[2:](leaf := hidden.detach().requires_grad_()).square().sum().backward()
    torch.autograd.backward([hidden, hidden.square().sum()], [leaf.grad, None])


NOT_FROM_A_SCALAR = {
    "rows": from_rows,
    "two": two_losses,
    "stage and loss": a_stage_and_a_new_loss,
    "no parameter": functools.partial(in_stages, cut=5),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("after_a_scalar", [False, True])
@pytest.mark.parametrize("name", NOT_FROM_A_SCALAR)
def test_a_declared_sum_is_refused_where_no_scalar_is_behind_the_call(name, after_a_scalar):
    def passes(model, x):
        if after_a_scalar:
            model(x).sum().backward()
        NOT_FROM_A_SCALAR[name](model, x)

    with refused("begins at a tensor that is no scalar"):
        declared_sum(Together({}), passes)


WITHOUT_LOADER = """
import torch, dpl
dpl.init()
model = torch.nn.Linear(1, 1, bias=False)
plain = torch.optim.SGD(model.parameters())
optimizer = dpl.DistributedOptimizer(plain, model, loss_reduction="sum")
model(torch.tensor([[1.0 + dpl.rank()]])).sum().backward()
assert model.weight.grad.item() == 3, model.weight.grad
"""


@pytest.mark.slow
def test_a_declared_sum_needs_no_loader():
    """In a job of its own, since any earlier loader would have had dpl watch backward()."""
    command = [DPL_RUN, "--cpu", "--timeout", "120", "-np", "2", sys.executable, "-c"]
    subprocess.run([*command, WITHOUT_LOADER], check=True, timeout=150)
