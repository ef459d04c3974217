"""A resumed run gets the batches that the uninterrupted one does."""

import functools
import itertools

import pytest

import dpl
from support.loops import fit, learner, load, loss_of, pairs, strict
from support.oracle import assert_trains_as_one
from support.ranks import on_ranks


def summed_loss(model, batches):
    return sum(loss_of(model, batch) for batch in batches)


def zipped(run, lengths, resumes_at):
    """Resumes after the steps in `resumes_at`, and after each epoch."""
    model, optimizer = learner(run)
    datasets, held_out = [pairs(run, length) for length in lengths], load(run, pairs(run, 6))
    loaders, step = [load(run, each) for each in datasets], 0

    def resume():
        for number, dataset in enumerate(() if run.alone else datasets):
            state, loaders[number] = loaders[number].state_dict(), load(run, dataset)
            loaders[number].load_state_dict(state)

    def train_until_resumed():
        nonlocal step
        for batches in zip(*loaders, strict=False):
            fit(model, optimizer, [batches], summed_loss)
            step += 1
            if step in resumes_at and not run.alone:
                resume()
                return True
        return False

    for _ in range(3):
        while train_until_resumed():
            pass
        for batch in held_out:
            run.average(loss_of(model, batch))
        resume()
    return model


@on_ranks("3-shm")
@pytest.mark.parametrize("lengths", [(12, 12), (12, 18), (24, 12)], ids=str)
def test_loaders_under_zip_end_their_epochs_together(lengths):
    strict()
    for resumes_at in (), (1, 4):  # step 4 is the last of its epoch
        assert_trains_as_one(functools.partial(zipped, lengths=lengths, resumes_at=resumes_at))


def left_after_a_validation(loader, other):
    for _ in loader:
        list(other)
        break


def left_under_zip(loader, other):
    for _ in zip(loader, other, strict=False):
        break


def kept_beyond_the_other_loop(loader, other):
    kept = iter(loader)
    for _ in other:
        next(kept)
    return kept


def left_after_the_other_began_again(loader, other):
    batches, others = iter(loader), iter(other)
    next(batches)
    list(itertools.islice(itertools.chain(others, other), 2))


def resumed_and_never_read(loader, other):
    loader.load_state_dict(loader.state_dict() | {"position": 3})
    _batches = iter(loader)
    list(other)


@on_ranks("3-shm")
def test_a_loop_keeps_its_place_where_another_has_run_out_for_other_reasons():
    for read in (
        left_after_a_validation,
        left_under_zip,
        kept_beyond_the_other_loop,
        left_after_the_other_began_again,
        resumed_and_never_read,
    ):
        loader, resumed = (dpl.DataLoader(range(9), 3) for _ in range(2))
        _kept = read(loader, dpl.DataLoader(range(3), 3))
        resumed.load_state_dict(loader.state_dict())
        assert [resumed.gather(x).tolist() for x in resumed] == [[3, 4, 5], [6, 7, 8]], read
