"""loss_reduction="sum" scales a pass once, whatever its graph is."""

import functools
import subprocess
import sys

import pytest
import torch
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support.hosts import DPL_RUN
from support.losses import first_labelled, samples, tokens
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks
from support.told import refused, warned_on_some_rank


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
    term.backward(leaf.grad.clone())


def by_a_surrogate(model, x):
    hidden = model[:2](x)
    model[2:](leaf := hidden.detach().requires_grad_()).square().sum().backward()
    (hidden * leaf.grad).sum().backward()


def two_heads_on_one_cut(model, x):
    leaf = (hidden := model[:2](x)).detach().requires_grad_()
    model[2:](leaf).square().sum().backward()
    model[2:](leaf).sum().backward()
    hidden.backward(leaf.grad)


def cut_by_inputs(model, x):
    loss = model[2:](hidden := model[:2](x)).square().sum()
    loss.backward(inputs=[hidden, *model[2:].parameters()], retain_graph=True)
    hidden.backward(hidden.grad)


def two_losses(model, x):
    torch.autograd.backward([first := model(x).sum(), first + model(x).square().sum()])


def from_rows(model, x):
    (out := model(x)).backward(torch.ones_like(out))


def a_stage_and_a_new_loss(model, x):
    hidden = model[:2](x)
    model[2:](leaf := hidden.detach().requires_grad_()).square().sum().backward()
    torch.autograd.backward([hidden, hidden.square().sum()], [leaf.grad, None])


def with_the_inputs_gradient(model, x):
    checkpoint(model, x := x.clone().requires_grad_(), use_reentrant=True).square().sum().backward()
    model(x.detach() + x.grad).square().sum().backward()


GRAPHS = {
    "two stages": functools.partial(in_stages, cut=2),
    "three stages": in_three_stages,
    "no parameter in the first stage": functools.partial(in_stages, cut=5),
    "scalar": cut_at_a_scalar,
    "surrogate": by_a_surrogate,
    "two heads": two_heads_on_one_cut,
    "inputs": cut_by_inputs,
    "two losses": two_losses,
    "rows": from_rows,
    "stage and loss": a_stage_and_a_new_loss,
    "adversarial": with_the_inputs_gradient,
}


@on_ranks("3-shm")
@pytest.mark.parametrize("name", GRAPHS)
def test_a_declared_sum_is_scaled_once_in_any_graph(name):
    assert_trains_as_one(lambda run: declared_sum(run, GRAPHS[name]))


@on_ranks("3-shm")
@pytest.mark.parametrize("name", ["two stages", "surrogate", "adversarial"])
def test_a_declared_sum_over_microbatches(name):
    def script(run):
        model = run.build(mlp)
        plain = torch.optim.SGD(model.parameters(), lr=0.02)
        optimizer = run.wrap(plain, model, loss_reduction="sum")
        if run.alone:
            batches = ([batch] for batch in data.DataLoader(samples(run), 11))
        else:
            batches = dpl.MicrobatchLoader(samples(run), 11, microbatch_size=3)
        for batch in batches:
            optimizer.zero_grad()
            for x, _ in batch:
                GRAPHS[name](model, x)
            optimizer.step()
        return model

    assert_trains_as_one(script)


def with_two_optimizers(run, first, second):
    model = run.build(mlp)
    optimizers = [
        run.wrap(torch.optim.SGD(part.parameters(), lr=0.02), part, loss_reduction=reduction)
        for part, reduction in ((model[:2], first), (model[2:], second))
    ]
    for x, _ in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
        model.zero_grad()
        in_stages(model, x, cut=2)
        for optimizer in optimizers:
            optimizer.step()
    return model


@on_ranks("3-shm")
def test_stages_may_have_optimizers_of_their_own():
    assert_trains_as_one(lambda run: with_two_optimizers(run, "sum", "sum"))


@on_ranks("3-shm")
@pytest.mark.parametrize("reductions", [("sum", "auto"), ("auto", "sum")])
def test_a_stage_is_refused_unless_all_optimizers_declare_their_loss(reductions):
    with refused("Give each optimizer a loss_reduction"):
        with_two_optimizers(Together({}), *reductions)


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


def actor_and_critic(run, reductions, freezes, least_label=0):
    actor, critic = run.build(mlp), run.build(lambda: mlp(3, 1))
    optimizer, _other = (
        run.wrap(torch.optim.SGD(each.parameters(), lr=0.02), each, loss_reduction=reduction)
        for each, reduction in zip((actor, critic), reductions, strict=True)
    )
    critic.requires_grad_(not freezes)
    for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
        optimizer.zero_grad()
        (
            critic(out := actor(x)).mean() + tokens(out, first_labelled(y).clamp(min=least_label))
        ).backward()
        optimizer.step()
    return actor


@on_ranks("3-shm")
@pytest.mark.parametrize("reductions", [("auto", "sum"), ("auto", "mean"), ("mean", "sum")])
def test_one_optimizers_declaration_does_not_decide_for_another(reductions):
    assert_trains_as_one(lambda run: actor_and_critic(run, reductions, freezes=True))
    if "sum" in reductions:
        with refused("optimizers with different values of loss_reduction"):
            actor_and_critic(Together({}), reductions, freezes=False)
    else:  # "mean" differs from "auto" only for a mask or a sum
        assert_trains_as_one(lambda run: actor_and_critic(run, reductions, freezes=False))
        with warned_on_some_rank("optimizers with different values of loss_reduction"):
            actor_and_critic(Together({}), reductions, freezes=False, least_label=-100)


@on_ranks("3-shm")
def test_an_earlier_optimizer_of_the_same_parameters_declares_nothing():
    def script(run):
        model = run.build(mlp)
        _earlier = run.wrap(torch.optim.SGD(model.parameters()), model)
        plain = torch.optim.SGD(model.parameters(), lr=0.02)
        optimizer = run.wrap(plain, model, loss_reduction="sum")
        for x, _ in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
            model(x).square().sum().backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


COUNTED_ONCE = {
    "a squared norm": lambda w, z: w.norm() ** 2,
    "a gathered covariance": lambda w, z: (z.T @ z).square().sum() / 100,
}


@on_ranks("3-shm")
@pytest.mark.parametrize("name", COUNTED_ONCE)
def test_what_every_rank_computes_counts_once_in_a_declared_sum(name):
    def script(run):
        model = run.build(mlp)
        plain = torch.optim.SGD(model.parameters(), lr=0.002)
        optimizer = run.wrap(plain, model, loss_reduction="sum")
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7)
        for x, _ in loader:
            out, bias = model(x[:, 0]), model[0].bias
            whole = out if run.alone else loader.gather(out, grad=True)
            of_samples = out.square().sum() + len(x) * bias[0] + (x @ model[0].weight.T).sum()
            of_samples += sum(model[0].weight[k] @ model[0].weight[0] for k in x.argmax(2)[:, 0])
            optimizer.zero_grad()
            (of_samples + COUNTED_ONCE[name](model[0].weight, whole)).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)
