"""A batch counts as its weight_fn, set_weight or its kept samples say."""

import contextlib
import functools

import pytest
import torch
from torch.utils import data

import dpl
from support.loops import (
    Listed,
    epochs,
    fit,
    for_each_reader,
    learner,
    load,
    loss_of,
    pairs,
    rows,
    strict,
    token_loss,
    tokens,
)
from support.oracle import Together, assert_trains_as_one, mlp
from support.ranks import on_ranks


@on_ranks("3-shm", slow=["3-sim", "2+1"])
def test_weight_fn():
    classes = torch.tensor([0.5, 1, 3]).double()

    def script(run, read):
        model, optimizer = learner(run)
        count = lambda batch: classes[batch[1][batch[1] >= 0]].sum()  # noqa: E731
        loader, logged = load(run, tokens(run), weight_fn=count), []
        for number, batch in enumerate(read(epochs(loader, 2)), 1):
            loss = token_loss(model, batch, weight=classes.to(run.device))
            logged.append(run.average(loss))
            with run.no_sync(optimizer) if number % 3 == 1 else contextlib.nullcontext():
                loss.backward()
            if number % 3 != 1:
                optimizer.step()
                optimizer.zero_grad()
        return [model, *logged]

    strict()
    for_each_reader(script, ["plain", "copies ahead", "thread"])
    before = dpl.stats()
    list(dpl.DataLoader(range(9), 4, weight_fn=len))
    assert dpl.stats() == before
    with pytest.raises(ValueError, match="a weight must be a finite number"):
        list(dpl.DataLoader(range(9), 9, weight_fn=lambda _: -1))


@on_ranks("3-shm")
def test_a_rank_with_filler_may_skip_its_pass_under_a_weight_fn():
    def script(run):
        model, optimizer = learner(run)
        loader = load(run, tokens(run), weight_fn=lambda batch: (batch[1] >= 0).sum())
        for batch in epochs(loader, 2):
            optimizer.zero_grad()
            if run.alone or loader.samples:
                token_loss(model, batch).backward()
            optimizer.step()
        return model

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
@pytest.mark.slow
def test_set_weight_goes_to_the_batch_in_use():
    def script(run, read, number=int):
        model, optimizer = learner(run)
        for batch in read(epochs(load(run, tokens(run)), 2)):
            labels = batch["y"] if isinstance(batch, dict) else batch[1]
            if not run.alone:
                dpl.set_weight(number((labels >= 0).sum()))
            fit(model, optimizer, [batch], token_loss)
        return model

    strict()
    for_each_reader(script)
    for_each_reader(functools.partial(script, number=torch.as_tensor))


def without_large(samples):
    return data.default_collate([each for each in samples if each is not None and each[0][0] < 9])


@on_ranks("3-shm", slow=["3-sim", "2+1"])
def test_a_collate_fn_that_drops_samples():
    def script(run, local=False, **options):
        model, optimizer = learner(run)
        dataset = list(pairs(run, 27))
        dataset[1] = dataset[2] = dataset[26] = None
        dataset[12][0][0] = 10
        for batch in load(run, dataset, 9, collate_fn=without_large, **options):
            with run.no_sync(optimizer) if local else contextlib.nullcontext():
                loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    strict()
    assert_trains_as_one(script)
    assert_trains_as_one(functools.partial(script, local=True, weight_fn=lambda b: len(b[0])))
    samples = [each for pair in pairs(Together({}), 3) for each in (None, pair)]
    dropping = dpl.DataLoader(samples, 6, collate_fn=without_large)  # each rank drops one
    model, optimizer = learner(Together({}))
    with pytest.raises(dpl.DplError, match=r"left out samples.*weight_fn"), optimizer.no_sync():
        fit(model, optimizer, dropping)


def or_nothing(samples):
    kept = [each for each in samples if each is not None and each[0][0] < 9]
    return data.default_collate(kept) if kept else None


@on_ranks("3-shm")
def test_a_share_that_collate_fn_empties_counts_0():
    def script(run, collate, kind=list, **options):
        model, optimizer = learner(run)
        dataset = list(pairs(run, 20))
        dataset[0] = dataset[1] = dataset[2] = dataset[18] = None
        for large in 12, 13, 14:
            dataset[large][0][0] = 10
        if collate is or_nothing:  # a whole batch, which all ranks must skip
            dataset = [None] * 9 + dataset
        loader, seen = load(run, kind(dataset), 9, collate_fn=collate, **options), []
        for batch in filter(None, loader):
            fit(model, optimizer, [batch])
            seen.append(batch[1] if run.alone else loader.gather(batch[1]))
        return [model, *seen]

    strict()
    for collate in without_large, or_nothing:
        assert_trains_as_one(functools.partial(script, collate=collate))
    assert_trains_as_one(functools.partial(script, collate=without_large, kind=Listed))
    assert_trains_as_one(functools.partial(script, collate=or_nothing, weight_fn=rows))
    # A collate_fn that fails for another reason is not passed over.
    ragged = [torch.ones(1), torch.ones(2)] * 3
    with pytest.raises(RuntimeError, match="got 2 of the batch's 6 samples"):
        next(iter(dpl.DataLoader(ragged, 6, collate_fn=torch.stack)))


@on_ranks("3-shm")
def test_a_closure_that_runs_over_a_loader():
    def script(run, count, averages=False):
        model = run.build(mlp)
        search = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer, loader = run.wrap(search, model), load(run, pairs(run, count), 4)

        def closure():
            optimizer.zero_grad()
            total = 0
            for batch in loader:
                (loss := loss_of(model, batch)).backward()
                total += (run.average(loss) if averages else loss).item()
            return total

        return [model, torch.tensor(optimizer.step(closure), dtype=torch.float64)]

    strict()
    assert_trains_as_one(functools.partial(script, count=8))
    assert_trains_as_one(functools.partial(script, count=9, averages=True))
    with pytest.raises(dpl.DplError, match=r"closure runs over.*dpl\.average\(loss\)"):
        script(Together({}), 9)
