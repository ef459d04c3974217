"""A term counts as what it is over: a selection, the gathered batch, or the parameters alone."""

import functools

import pytest
import torch
from torch.nn import functional as F
from torch.utils import data

import dpl
from support import losses
from support.loops import strict
from support.losses import IN_PARTS, LOSSES, masked_mean, samples, summed, tokens
from support.oracle import Together, assert_trains_as_one, case, mlp
from support.ranks import on_ranks
from support.told import refused


def script(run, loss, size=7, closure=False, **options):
    """`loss` gets this rank's results and labels, and a function that gathers."""
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model, **options)
    loader, found = (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), size), []
    gather = (lambda rows: rows) if run.alone else functools.partial(loader.gather, grad=True)
    for x, y in loader:

        def backward(x=x, y=y):
            optimizer.zero_grad()
            (value := loss(model(x), y, gather)).backward()
            return value

        if closure:
            found.append(optimizer.step(backward))
        else:
            backward()
            optimizer.step()
    return model, *found


def on_the_whole(loss):
    return lambda out, y, gather: loss(gather(out), gather(y))


COUPLING = {
    "the root of a mean over labels": lambda out, y: (tokens(out, y) + 1).sqrt(),
    "the root of a masked mean": lambda out, y: (masked_mean(out, y) + 1).sqrt(),
    "two views": lambda out, y: F.cross_entropy(
        (both := torch.cat([out[:, 0], out[:, 1]])) @ both.T,
        torch.arange(len(both)).flip(0),
        reduction="sum",
    ),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("size", [pytest.param(6, marks=pytest.mark.slow), 7])
def test_every_loss_matches_on_the_whole(size):
    strict()
    for name, loss in (LOSSES | COUPLING).items():
        with case(name):
            assert_trains_as_one(functools.partial(script, loss=on_the_whole(loss), size=size))


@on_ranks("3-shm")
@pytest.mark.parametrize("options", [{}, {"loss_reduction": "sum"}])
def test_a_closure_returns_a_sum_over_the_whole_once(options):
    whole = on_the_whole(summed)
    assert_trains_as_one(functools.partial(script, loss=whole, closure=True, **options))


@on_ranks("3-shm")
def test_a_line_search_over_a_sum_with_a_penalty():
    def script(run, adds_up):
        model = run.build(mlp)
        search = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer, found = run.wrap(search, model, loss_reduction="sum"), []
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 16):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                own = summed(model(x), y)
                penalty = 0.5 * sum(p.square().sum() for p in model.parameters())
                (own + penalty).backward()
                return (dpl.allreduce(own.detach()) if adds_up and not run.alone else own) + penalty

            found.append(optimizer.step(closure))
        return model, *found

    assert_trains_as_one(functools.partial(script, adds_up=True), 1e-8)
    with refused(r"Return dpl\.allreduce"):
        script(Together({}), adds_up=False)


@on_ranks("3-shm")
def test_a_sum_over_the_whole_beside_a_term_over_the_share():
    def with_a_mean(out, y, gather):
        return summed(gather(out), y) + tokens(out, y)

    def with_a_sum(out, y, gather):
        return gather(out).square().sum() + out.sum()

    strict()
    assert_trains_as_one(functools.partial(script, loss=with_a_mean))
    assert_trains_as_one(functools.partial(script, loss=with_a_sum, loss_reduction="sum"))


@on_ranks("3-shm")
@pytest.mark.parametrize("size", [3, 6])
def test_a_sum_over_the_share_against_gathered_keys_needs_a_declaration(size):
    def loss(out, y, gather):
        scores = (out[:, None, 0] * gather(out[:, 1])[None]).sum(-1)
        return F.mse_loss(scores, torch.ones_like(scores), reduction="sum")

    assert_trains_as_one(functools.partial(script, loss=loss, size=size, loss_reduction="sum"))
    with refused("depends on a gather"):
        script(Together({}), loss, size)


def to_an_anchor(model):
    return sum(F.mse_loss(p, torch.ones_like(p), reduction="sum") for p in model.parameters())


def decay(model):
    return 0.1 * torch.nn.utils.parameters_to_vector(model.parameters()).square().sum()


PENALIZED = {
    "beside a mean": (lambda model, x, y: tokens(model(x), y) + to_an_anchor(model), "auto"),
    "beside a sum": (lambda model, x, y: summed(model(x), y) + to_an_anchor(model), "auto"),
    "beside a declared sum": (lambda model, x, y: model(x).square().sum() + decay(model), "sum"),
    "no penalty": (lambda model, x, y: summed(model[0].weight[0] * x, y), "auto"),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("name", PENALIZED)
def test_a_penalty_on_the_parameters_counts_once(name):
    loss, reduction = PENALIZED[name]

    def penalized(run):
        model = run.build(mlp)
        plain = torch.optim.SGD(model.parameters(), lr=0.002)
        optimizer = run.wrap(plain, model, loss_reduction=reduction)
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
            optimizer.zero_grad()
            loss(model, x, y).backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(penalized)


def in_microbatches(run, loss):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model)
    for batch in (data.DataLoader if run.alone else IN_PARTS)(samples(run), 7):
        optimizer.zero_grad()
        for x, y in [batch] if run.alone else batch:
            loss(model, x.to(run.device), y.to(run.device)).backward()
        optimizer.step()
    return model


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize("is_penalty", [False, True])
def test_microbatches_refuse_to_lose_a_term_beside_one_that_is_over_nothing(is_penalty):
    def loss(model, x, y):
        other = decay(model) if is_penalty else model(x).mean()
        return tokens(model(x), torch.full_like(y, -100)) + other

    with refused("over nothing in the whole batch"):
        in_microbatches(Together({}), loss)


def pooled(out, y, pool):
    """As over the nodes of each graph in a batch. Some samples have a single row, and some 3."""
    kept = (y > 0) | (torch.arange(4) == 0)
    rows, owners = out[kept], kept.nonzero()[:, 0]
    return torch.cat([pool(rows[owners == each]) for each in range(len(y))]).square().mean()


JOINED = {
    "two selections": lambda out, y: torch.cat([out[y >= 0].square(), out[y == 1]]).mean(),
    "then reduced": lambda out, y: torch.cat([out[y >= 0], out[y == 1]]).square().sum(-1).mean(),
    "side by side": lambda out, y: torch.cat([out[y >= 0], out[y >= 0].square()], 1).mean(),
    "after all rows": lambda out, y: torch.cat([out[:, 0], out[y >= 0].square()]).mean(),
    "a selection from each sample": lambda out, y: torch.cat(
        [a[b >= 0].square() for a, b in zip(out, y, strict=True)]
    ).mean(),
    # These are means over the samples.
    "within each sample": lambda out, y: torch.stack(
        [torch.cat([a[b >= 0], a[:1]]).square().mean() for a, b in zip(out, y, strict=True)]
    ).mean(),
    "pooled by a mean": functools.partial(pooled, pool=lambda rows: rows.mean(-2, keepdim=True)),
    "pooled by a maximum": functools.partial(pooled, pool=lambda rows: rows.amax(0)[None]),
    "the last rows": functools.partial(pooled, pool=lambda rows: rows[-1][None]),
    "pooled by attention": functools.partial(pooled, pool=lambda rows: rows[:, :1].T @ rows),
    "chosen sums": lambda out, y: torch.cat([out.square().sum(0)[[0, 2]]] * 2).mean() / len(y),
    "chosen channels": lambda out, y: torch.cat([out.square().mean((0, 1))[[0, 2]]] * 2).mean(),
}


@on_ranks("3-shm")
@pytest.mark.parametrize(("size", "loader"), [(3, None), (7, None), (7, losses.IN_PARTS)])
def test_a_mean_of_joined_selections_goes_by_its_elements(size, loader):
    strict()
    for name, loss in JOINED.items():
        with case(name):
            train = functools.partial(losses.script, loss=loss, size=size, loader=loader)
            assert_trains_as_one(train)
