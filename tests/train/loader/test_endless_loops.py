"""Loops that count steps, and fetch each batch before the last one's step is over."""

import functools
import itertools

import pytest
import torch

import dpl
from support.loops import ahead, copied, fit, learner, load, loss_of, pairs, strict
from support.oracle import Together, assert_trains_as_one
from support.ranks import on_ranks
from support.told import refused


def for_ever(loader):
    while True:
        yield from loader


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@on_ranks("3-shm")
@pytest.mark.parametrize("samples", [18, 19, 23])
@pytest.mark.parametrize("evaluated", ["nothing", "another loader", "the same"])
def test_a_fetch_between_forward_and_backward(samples, evaluated):
    def script(run):
        (model, optimizer), logged = learner(run), []
        batches, held_out = (for_ever(load(run, pairs(run, n), 7)) for n in (samples, 9))
        held_out, batch = batches if evaluated == "the same" else held_out, next(batches)
        for step in range(10):
            with torch.no_grad():
                for _ in range(4 * (evaluated != "nothing" and step % 5 == 0)):
                    run.average(loss_of(model, next(held_out)))
            loss = model(batch[0]).square().mean()
            batch = next(batches)
            update(optimizer, loss)
            logged.append(run.average(loss))
        return model, *logged

    strict()
    assert_trains_as_one(script)


def save_then_train(batches, steps, forward, backward, save):
    for step, batch in zip(steps, batches, strict=False):
        save(step)
        backward(forward(batch))


def fetch_after_the_step(batches, steps, forward, backward, save):
    batch = next(batches)
    for step in steps:
        save(step)
        backward(forward(batch))
        batch = next(batches)


def fetch_before_backward(batches, steps, forward, backward, save):
    batch = next(batches)
    for step in steps:
        save(step)
        loss = forward(batch)
        batch = next(batches)
        backward(loss)


@on_ranks("1", "3-shm")
@pytest.mark.parametrize("loop", [0, 1, 2], ids=["at the top", "after step", "before backward"])
def test_a_resumed_run_trains_on_the_batch_that_had_been_fetched(loop):
    def run_from(first, state):
        run, states, trained = Together({}), {}, []
        model, optimizer = learner(run)
        loader = load(run, pairs(Together({}), 19), 7, shuffle=True, seed=1)
        if state:
            loader.load_state_dict(state)

        def forward(batch):
            trained.append(batch[0].tolist())
            return loss_of(model, batch)

        def save(step):
            states[step] = loader.state_dict()

        train = (save_then_train, fetch_after_the_step, fetch_before_backward)[loop]
        backward = functools.partial(update, optimizer)
        train(for_ever(loader), range(first, 8), forward, backward, save)
        return states, trained

    states, trained = run_from(0, None)
    for step in range(1, 7):
        again, rest = run_from(step, states[step])
        assert rest == trained[step:]
        assert run_from(step, again[step])[1] == rest


@on_ranks("3-shm")
def test_cycle_is_refused_on_the_rest_of_a_resumed_epoch():
    run = Together({})
    model, optimizer = learner(run)
    loader = load(run, pairs(run, 18))
    loader.load_state_dict(loader.state_dict() | {"position": 6})
    with refused("yield from loader"):
        for batch in itertools.islice(itertools.cycle(loader), 3):
            update(optimizer, loss_of(model, batch))


@on_ranks("3-shm")
def test_a_gather_of_all_batches_after_the_loop_is_refused():
    loader = dpl.DataLoader(range(11), 5)
    results = [torch.ones(len(share)) for share in loader]
    with refused("inside the loop"):
        loader.gather(torch.cat(results))
    loader = dpl.DataLoader(range(12), 6)
    assert loader.gather(torch.cat([share.double() for share in loader])).sum() == sum(range(12))


@on_ranks("3-shm")
def test_a_prefetcher_resumes_with_one_batch_left():
    def script(run):
        model, optimizer = learner(run)
        loader = load(run, dataset := pairs(run, 19), 7)
        for batch in itertools.islice(batches := ahead(copied(loader)), 2):
            update(optimizer, loss_of(model, batch))
        if not run.alone:
            state, loader = loader.state_dict(), load(run, dataset, 7)
            loader.load_state_dict(state)
            batches = ahead(copied(loader))
        return fit(model, optimizer, batches)

    strict()
    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_the_batch_size_of_torchs_batch_sampler_can_be_changed():
    loader = dpl.DataLoader(range(12), 3)
    loader.batch_sampler.batch_size = 6
    assert [len(loader.gather(batch)) for batch in loader] == [6] * len(loader) == [6, 6]
