"""step(closure) gives its optimizer, and returns, the whole batch's loss."""

import functools

import pytest
import torch
from torch.utils import data

import dpl
from support.loops import strict
from support.losses import IN_PARTS, masked_mean, samples, summed, tokens
from support.oracle import Together, assert_trains_as_one, case, mlp
from support.ranks import on_ranks
from support.told import refused


@on_ranks("3-shm")
def test_a_line_search_gets_the_loss_that_fits_its_gradient():
    def script(run, loss):
        model = run.build(mlp)
        search = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer, found = run.wrap(search, model), []
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 16):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                (value := loss(model(x), y)).backward()
                return value

            found.append(optimizer.step(closure))
        return model, *found

    for loss in tokens, masked_mean, summed:
        assert_trains_as_one(functools.partial(script, loss=loss), 1e-8)
    with refused("LBFGS needs the whole batch's loss"):
        script(Together({}), lambda out, y: tokens(out, y) + out.square().mean())


def own_loss(batch, loss_of, loader):
    (loss := loss_of(batch)).backward()
    return loss


def in_two_passes(batch, loss_of, loader):
    return sum(own_loss(batch, loss_of, loader).item() for _ in range(2))


def added_up(batch, loss_of, loader):
    loss = own_loss(batch, loss_of, loader).detach()
    return dpl.allreduce(loss) if isinstance(loader, dpl.DataLoader) else loss


def from_microbatches(batch, loss_of, loader):
    is_cut = isinstance(loader, dpl.MicrobatchLoader)
    return batch.backward(loss_of) if is_cut else own_loss(batch, loss_of, loader)


RETURNS = {
    "a number": lambda *given: own_loss(*given).item(),
    "detached": lambda *given: own_loss(*given).detach(),
    "two passes": in_two_passes,
    "added up": added_up,
    "microbatches": from_microbatches,
}


def without_graph(run, name, loss, kind, **options):
    model = run.build(mlp)
    optimizer = run.wrap(kind(model.parameters()), model, **options)
    loader_kind = IN_PARTS if name == "microbatches" else dpl.DataLoader
    loader = (data.DataLoader if run.alone else loader_kind)(samples(run), 16)
    for batch in loader:

        def closure(batch=batch):
            optimizer.zero_grad()
            return RETURNS[name](batch, lambda part: loss(model(part[0]), part[1]), loader)

        found = optimizer.step(closure)
    return model, torch.tensor(float(found.detach() if torch.is_tensor(found) else found))


@on_ranks("3-shm")
@pytest.mark.parametrize("name", RETURNS)
def test_a_line_search_gets_the_whole_loss_from_a_closure_that_returns_no_graph(name):
    search = functools.partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    train = functools.partial(without_graph, name=name, kind=search)
    strict()
    for loss in [summed] if name == "added up" else [summed, tokens]:
        assert_trains_as_one(functools.partial(train, loss=loss), 1e-6)
    assert_trains_as_one(functools.partial(train, loss=summed, loss_reduction="sum"), 1e-6)


@on_ranks("3-shm")
@pytest.mark.parametrize("shard", [False, True])
def test_step_returns_a_declared_sum_once(shard):
    kind = functools.partial(torch.optim.SGD, lr=0.01)
    train = functools.partial(without_graph, loss=summed, kind=kind, loss_reduction="sum")
    for name in RETURNS:
        with case(name):
            assert_trains_as_one(functools.partial(train, name=name), 1e-6, shard=shard)


@on_ranks("3-shm")
def test_a_line_search_takes_the_terms_averages_where_one_rank_has_all_samples():
    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.LBFGS(model.parameters(), max_iter=2), model)
        x, y = samples(run)[:1]
        y[0, 1], y[0, 0] = -100, 0
        dataset = data.TensorDataset(x, y)
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(dataset, 4):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                terms = tokens(model(x), y), model(x).square().mean()
                sum(terms).backward()
                return sum(map(run.average, terms))

            found = optimizer.step(closure)
        return model, found

    assert_trains_as_one(script)
