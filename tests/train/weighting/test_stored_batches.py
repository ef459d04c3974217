"""A batch that is kept beyond the loader's loop counts as it would inside, or is refused."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch.utils import data

import dpl
from support.loops import learner, load, loss_of, pairs, strict
from support.losses import LOSSES, samples, summed, tokens
from support.oracle import Together, assert_trains_as_one, case, mlp
from support.ranks import on_ranks
from support.sharded import assert_shards_train_as_one, process_group
from support.told import refused, warned_on_some_rank

REFUSED = "sum", "two sums", "stacked sums", "the sum of a loss that is not reduced"
REFUSED += "scaled as by a GradScaler", "stacked terms with weights"
REFUSED += "Python's sum of stacked sums", "a sum behind a backward hook"


def copies(loader):
    return [[each.clone() for each in batch] for batch in loader] * 2


def first(loader):
    return [next(iter(loader))] * 2


KEPT = {
    "the first": first,
    "the first, anew": lambda loader: (next(iter(loader)) for _ in range(2)),
    "copies": copies,
    "a cycle": lambda loader: itertools.islice(itertools.cycle(loader), 5),
    "a list": list,
}


def even_loader(run):
    """On three ranks its shares have 2, 2 and 1 samples."""
    dataset = data.Subset(samples(run), range(5 * run.ranks))
    return (data.DataLoader if run.alone else dpl.DataLoader)(dataset, 2 * run.ranks)


def script(run, loss, keep=first, local=False, **options):
    model = run.build(mlp)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model, **options)
    for x, y in keep(even_loader(run)):
        optimizer.zero_grad()
        with run.no_sync(optimizer) if local else contextlib.nullcontext():
            loss(model(x.to(run.device)), y.to(run.device)).backward()
        optimizer.step()
    return model


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize("compiling", [False, True])
def test_however_the_batches_are_kept(compiling):
    strict(compiling)
    for keep in KEPT.values():
        assert_trains_as_one(functools.partial(script, loss=tokens, keep=keep))


@on_ranks("3-shm")
def test_means_match():
    strict()
    for name in sorted(LOSSES.keys() - REFUSED):
        with case(name):
            assert_trains_as_one(functools.partial(script, loss=LOSSES[name]))
    assert_trains_as_one(functools.partial(script, loss=tokens, local=True))


@pytest.mark.slow
@on_ranks("3-shm")
def test_under_fully_shard():
    with process_group():
        assert_shards_train_as_one(functools.partial(script, loss=tokens))


@on_ranks("3-shm")
@pytest.mark.parametrize("rows", [2, 5])
def test_a_term_for_each_sample_stays_a_mean_over_the_samples(rows):
    """The script's own data may have another number of rows than the loader's shares."""

    def own_data(run, loader):
        next(iter(loader))
        x, y = samples(run)[: 3 * rows]
        y[:, 0] = y[:, 0].clamp(min=0)
        return [(x, y) if run.alone else (x[dpl.rank() :: 3], y[dpl.rank() :: 3])]

    def loss(out, y):
        return sum(tokens(a[None], b[None]) for a, b in zip(out, y, strict=True)) / len(y)

    assert_trains_as_one(lambda run: script(run, loss, functools.partial(own_data, run)))


@on_ranks("3-shm")
def test_a_summed_loss_must_be_declared():
    """Nothing shows that the pass is on a share, rather than on data that every rank has."""
    with refused('outside the loop over.*loss_reduction="sum"'):
        script(Together({}), summed)
    assert_trains_as_one(functools.partial(script, loss=summed, loss_reduction="sum"))


@on_ranks("3-shm")
@pytest.mark.parametrize("kind", [float, torch.as_tensor])
def test_a_loss_that_the_script_weights_itself_is_not_weighted_twice(kind):
    def loss(run, out, y):
        y = y.clone()
        y[:, 0] = y[:, 0].clamp(min=0)
        count = (y >= 0).sum().double()
        return tokens(out, y) * kind(count / run.average(count))

    def weighted(run, **options):
        return script(run, functools.partial(loss, run), **options)

    assert_trains_as_one(functools.partial(weighted, loss_reduction="mean"))
    with warned_on_some_rank("cannot add those counts up"):
        weighted(Together({}))


@on_ranks("3-shm")
def test_set_weight_and_loaders_for_evaluation_leave_the_loss_unread():
    def declared(loader):
        batches = first(loader)
        dpl.set_weight(1)
        return batches

    by_rank = script(Together({}), tokens, loss_reduction="mean").state_dict()
    for keep in declared, torch.no_grad()(first):
        dpl.set_weight(1)
        torch.testing.assert_close(script(Together({}), tokens, keep).state_dict(), by_rank)


@on_ranks("3-shm")
def test_the_average_and_a_line_search_go_by_the_count_too():
    def searched(run):
        model = run.build(mlp)
        search = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer = run.wrap(search, model)
        x, y = next(iter(even_loader(run)))

        def closure():
            optimizer.zero_grad()
            (loss := tokens(model(x), y)).backward()
            return loss

        return model, optimizer.step(closure), run.average(tokens(model(x), y))

    assert_trains_as_one(searched, 1e-8)


@on_ranks("3-shm")
@pytest.mark.parametrize("goes_on", [False, True])
def test_after_a_pass_that_has_raised(goes_on):
    """One rank repeats the pass, or all go on to another batch, which has other counts."""

    def fail(_):
        raise MemoryError

    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        x, y = next(iter(even_loader(run)))
        if goes_on or run.is_first:
            (hidden := model[0](x)).register_hook(fail)
            with contextlib.suppress(MemoryError):
                tokens(model[1:](hidden), y.clamp(min=0) if goes_on else y).backward()
        optimizer.zero_grad()
        tokens(model(x), y).backward()
        optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_copies_with_a_weight_fn_match_by_the_count_or_are_refused():
    def with_weight_fn(run, loss):
        def keep(loader):
            loader = load(run, loader.dataset, 15, weight_fn=lambda batch: (batch[1] >= 0).sum())
            return [[each.numpy().copy() for each in batch] for batch in loader]

        return script(run, loss, lambda loader: [map(torch.tensor, each) for each in keep(loader)])

    def fused(out, y):
        return (out.square().sum(-1) * (y >= 0)).sum() / max((y >= 0).sum().item(), 1)

    assert_trains_as_one(functools.partial(with_weight_fn, loss=tokens))
    with refused("stored or read ahead"):
        with_weight_fn(Together({}), fused)


def cached_evaluation(run, count, size, mode=torch.no_grad, gives_weight=False):
    """As a script does that moves its validation set to the GPU once."""
    model, _optimizer = learner(run)
    loader, found = load(run, pairs(run, count), size), []
    with mode():
        cache = [
            ([x.clone(), y.clone()], len(x) if run.alone else loader.samples) for x, y in loader
        ]
    for _ in range(2):
        mean = dpl.Mean()
        with torch.no_grad():
            for batch, rows in () if run.alone else cache:
                mean.update(loss_of(model, batch), rows if gives_weight else None)
            found.append(loss_of(model, loader.dataset[:]) if run.alone else mean.compute())
    return found


@on_ranks("1", "3-shm")
@pytest.mark.parametrize("count", [12, 15, 13])
def test_a_mean_over_copies_whose_shares_differ_only_in_the_last_batch(count):
    strict()
    for mode in torch.no_grad, torch.enable_grad:
        assert_trains_as_one(functools.partial(cached_evaluation, count=count, size=6, mode=mode))


@on_ranks("3-shm")
@pytest.mark.parametrize(("compiling", "size"), [(False, 7), (True, 6)])
def test_a_mean_over_copies_that_cannot_be_told_apart_needs_their_weights(compiling, size):
    strict(compiling)
    with refused(r"dpl\.Mean.*loader\.samples"):
        cached_evaluation(Together({}), 15, size)
    assert_trains_as_one(lambda run: cached_evaluation(run, 15, size, gives_weight=True))


@on_ranks("3-shm")
def test_a_mean_of_other_values_is_unchanged_by_loaders_that_were_looked_at():
    strict()
    run = Together({})
    model, _optimizer = learner(run)
    for size in 6, 9, 7:
        next(iter(load(run, pairs(run, 19), size)))
    with torch.no_grad():
        dpl.average(sum(loss_of(model, batch) for batch in load(run, pairs(run, 19), 7)))
    mean = dpl.Mean()
    mean.update(dpl.rank())
    assert mean.compute() == 1
