"""Without marks, the order of the batches and their sizes tell which is in use, or dpl raises."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.utils import data

import dpl
from dpl.train.loader.tracker import BatchTracker
from support.loops import (
    READERS,
    ahead,
    copied,
    fit,
    in_chunks,
    in_fastest_thread,
    in_thread,
    learner,
    load,
    loss_of,
    pairs,
    strict,
)
from support.oracle import Together, assert_trains_as_one, case, mean_loss
from support.ranks import on_ranks
from support.told import refused


@on_ranks("3-shm")
def test_without_marks_the_first_batches_are_skipped_under_no_grad():
    """Otherwise nothing tells that from a prefetcher that passes on copies."""

    def script(run, mode, count=19):
        model, optimizer = learner(run)
        batches = iter(load(run, pairs(run, count)))
        with mode():
            next(batches)
        return fit(model, optimizer, batches)

    strict(compiling=True)
    assert_trains_as_one(functools.partial(script, mode=torch.no_grad))
    assert_trains_as_one(functools.partial(script, mode=torch.enable_grad, count=21))
    with pytest.raises(dpl.DplError, match=r"skipped.*torch\.no_grad\(\)"):
        script(Together({}), torch.enable_grad)


@on_ranks("3-shm")
def test_without_marks_the_rows_of_the_loss_tell_a_short_last_batch():
    def script(run, count, depth):
        arrays = lambda samples: [each.numpy() for each in data.default_collate(samples)]  # noqa: E731
        loader = load(run, pairs(run, count), 9, collate_fn=arrays)
        copies = ([torch.tensor(array) for array in batch] for batch in loader)
        return fit(*learner(run), ahead(copies, depth))

    strict()
    for count, depth in (37, 1), (40, 1), (41, 2):
        assert_trains_as_one(functools.partial(script, count=count, depth=depth))
    with pytest.raises(dpl.DplError, match="cannot tell which batch"):
        script(Together({}), 44, 1)  # on two ranks, the last share is as large as the others


@on_ranks("3-shm")
def test_stored_batches_without_marks_are_refused_if_uneven():
    def script(run, keep, size):
        loader = load(run, pairs(run, 2 * size), size)
        return fit(*learner(run), itertools.islice(keep(loader), 5))

    strict(compiling=True)
    for keep in itertools.cycle, list, lambda loader: itertools.repeat(next(iter(loader))):
        assert_trains_as_one(functools.partial(script, keep=keep, size=6))
        with pytest.raises(dpl.DplError, match="stored or read ahead"):
            script(Together({}), keep, 5)


@on_ranks("3-shm")
def test_a_plain_loop_that_replaces_its_batches_tensors_needs_no_marks():
    """After `batch[0] = batch[0].to(device)`, nothing holds the tensors that the loader gave."""

    def moved(batches):
        for batch in batches:
            batch[:] = [each.clone() for each in batch]
            yield batch

    def script(run):
        model, optimizer = learner(run)
        validation = iter(load(run, pairs(run, 9), 4))
        with torch.no_grad():
            logged = run.average(loss_of(model, next(validation)))
        for number, batch in enumerate(moved(load(run, pairs(run, 20)))):
            if number != 2:
                fit(model, optimizer, [batch])
        return model, logged

    strict(compiling=True)
    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_without_marks_a_mean_needs_batches_of_one_size_and_an_average_only_even_shares():
    strict(compiling=True)
    loader = dpl.DataLoader(pairs(Together({}), 15), 6)
    assert [dpl.average(dpl.rank()) for _ in ahead(copied(loader))] == [1, 1, 1]
    mean = dpl.Mean()
    with pytest.raises(dpl.DplError, match="cannot tell which batch"):
        for _ in ahead(copied(loader)):
            mean.update(1.0)


@on_ranks("3-shm")
def test_without_marks_windows_of_batches_match_or_raise():
    def popped(batches):
        batches = iter(batches)
        while window := list(itertools.islice(batches, 3)):
            while window:
                yield window.pop(0)

    def script(run, samples, saves=False, read=in_chunks):
        model, optimizer = learner(run)
        loader = load(run, pairs(run, samples))
        for number, batch in enumerate(read(loader)):
            fit(model, optimizer, [batch])
            if saves and number == 4 and not run.alone:
                loader.state_dict()
        return model

    strict(compiling=True)
    for samples in 28, 46, 48:
        with case(samples):
            assert_trains_as_one(functools.partial(script, samples=samples))
    for samples, saves in (34, False), (52, False), (48, True):
        with case(samples), pytest.raises(dpl.DplError, match="cannot tell which batch"):
            script(Together({}), samples, saves)
        assert_trains_as_one(functools.partial(script, samples=samples, saves=saves, read=popped))


@on_ranks("3-shm")
@pytest.mark.parametrize("samples", [13, 17])  # the last batch has filler, or shares of 2, 2 and 1
@pytest.mark.parametrize("compiling", [False, True])
def test_batches_that_leave_no_trace_never_get_equal_weights(samples, compiling):
    strict(compiling)
    model, optimizer = learner(run := Together({}))
    loader, stored = load(run, pairs(run, samples)), []
    if compiling:
        stored = list(loader)
    for batch in loader:
        fit(model, optimizer, [batch])
        stored += [] if compiling else [[each.clone() for each in batch]]
    fit(model, optimizer, [pairs(run, 4).tensors])  # other data, of one size on all ranks
    with refused("may be on a batch that was stored"):
        fit(model, optimizer, stored)
    dpl.set_weight(1)
    fit(model, optimizer, stored)


@on_ranks("3-shm")
def test_batches_that_cannot_be_traced_are_named_and_the_remedies_work():
    def script(run, read, remedy=None, count=19):
        model, optimizer = learner(run)
        by_hand = remedy == "by hand" and not run.alone
        loader = load(run, pairs(run, count), **{"auto_weight": False} if by_hand else {})

        def moved():
            for batch in loader:
                kept = batch if remedy == "keep" else None
                yield next(copied([batch])), by_hand and loader.samples, kept

        for batch, samples, _original in read(moved()):
            if by_hand:
                dpl.set_weight(samples)
            fit(model, optimizer, [batch])
        return model

    strict(compiling=True)
    for read in ahead, in_thread, in_fastest_thread:
        for remedy in "keep", "by hand":
            assert_trains_as_one(functools.partial(script, read=read, remedy=remedy))
    assert_trains_as_one(functools.partial(script, read=ahead))  # its last batch is short enough
    for read, count in (ahead, 23), (in_fastest_thread, 19):
        with pytest.raises(dpl.DplError, match="read ahead, as by a prefetcher"):
            script(Together({}), read, count=count)
    loader = dpl.DataLoader(pairs(Together({}), 24), 6)  # even, so only the position is in doubt
    fit(*learner(Together({})), itertools.islice(batches := ahead(copied(loader)), 2))
    with pytest.raises(dpl.DplError, match="the position"):
        loader.state_dict()
    batches.close()


@on_ranks("2-shm")
@pytest.mark.slow
def test_only_one_rank_can_tell_the_batch_of_a_compiled_model_behind_a_thread():
    """Without marks, that depends on how far each rank's thread has come."""

    def script(run):
        model, optimizer = learner(run)
        compiled = model if run.alone else torch.compile(model, backend="eager")
        fit(compiled, optimizer, READERS["copies in a thread"](load(run, pairs(run, 24))))
        return model

    unaware = mock.patch.object(BatchTracker, "weighed_by_rows", None)
    with unaware if dpl.rank() == 1 else contextlib.nullcontext():
        assert_trains_as_one(script)


def forward_passes_first(run, read, count, order):
    """The losses are plain means, so no count of theirs can make up for a wrong batch."""
    model, optimizer = learner(run)
    lists = [each.tolist() for each in torch.arange(28).split([6, 7, 8, 7])]
    kind = data.DataLoader if run.alone else dpl.DataLoader
    losses = []
    for batch in read(kind(pairs(run, 28), batch_sampler=lists)):
        x, _ = batch.values() if isinstance(batch, dict) else batch
        losses.append(mean_loss(model, x))
        if len(losses) == count:
            for loss in order(losses):
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.clear()
    return model


@on_ranks("3-shm")
@pytest.mark.parametrize("order", [iter, reversed], ids=["in turn", "in reverse"])
def test_several_forward_passes_before_the_first_backward_pass(order):
    strict()
    for name, count in ("plain", 2), ("plain", 3), ("ahead", 3), ("copies ahead", 2):
        with case((name, count)):
            read = READERS[name]
            assert_trains_as_one(
                functools.partial(forward_passes_first, read=read, count=count, order=order)
            )
    if order is reversed:
        with pytest.raises(dpl.DplError, match="computed before the latest batches"):
            forward_passes_first(Together({}), iter, 4, order)
