"""After a pass that has failed, a script that repeats it or skips the batch trains as one."""

import contextlib
import random
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import dpl
from support.loops import strict
from support.oracle import Together, assert_trains_as_one, case
from support.ranks import on_ranks
from support.told import warned_on_some_rank

DEPTH = 4
ZEROING = [
    lambda model: model.zero_grad(),
    lambda model: model.zero_grad(set_to_none=False),
    lambda model: [p.grad.data.zero_() for p in model.parameters() if p.grad is not None],
]


def layers():
    return nn.ModuleList(nn.Linear(6, 6).double() for _ in range(DEPTH))


def fail(_):
    raise MemoryError


def make_pass(model, x, y, failing_layer=None):
    """The second layer changes only some samples, so a rank may not use it."""
    for number, layer in enumerate(model):
        chosen = (x[:, 0] > (0.3 if number == 1 else -99)).nonzero()[:, 0]
        x = x.index_add(0, chosen, layer(x[chosen]).tanh()) if len(chosen) else x
        if number == failing_layer:
            x.register_hook(fail)
    F.cross_entropy(x, y).backward()


def batches(run, draw):
    x, y = run.whole(40, 6).cpu(), run.whole(40, 6).argmax(-1).cpu()
    size = draw.choice([6, 7])
    if run.alone or draw.random() < 0.5:
        loader = (data.DataLoader if run.alone else dpl.DataLoader)(data.TensorDataset(x, y), size)
        yield from loader
        return
    for whole in zip(x.split(size), y.split(size), strict=True):
        own = [each[dpl.rank() :: dpl.size()] for each in whole]
        dpl.set_weight(len(own[0]))
        yield own


def random_script(seed):
    def script(run):
        draw, draw_apart = random.Random(seed), random.Random(f"{seed} {dpl.rank()}")
        model = run.build(layers)
        plain = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = run.wrap(plain, model, max_grad_norm=draw.choice([None, 0.5]))
        for batch in batches(run, random.Random(seed)):
            x, y = (each.to(run.device) for each in batch)
            fault = draw.choice([None, "some fail", "all fail", "one is elsewhere"])
            zero, skips = draw.choice(ZEROING), draw.random() < 0.4
            accumulates, elsewhere = draw.random() < 0.3, draw.randrange(dpl.size())
            if fault and not run.alone:
                zero(model)
                if fault == "one is elsewhere":
                    with pytest.raises(dpl.MismatchError):
                        dpl.barrier() if dpl.rank() == elsewhere else make_pass(model, x + 1, y)
                elif fault == "all fail" or draw_apart.random() < 0.5:
                    with pytest.raises(MemoryError):
                        make_pass(model, x + 1, y, draw_apart.randrange(DEPTH))
            if skips and fault in ("all fail", "one is elsewhere"):
                continue
            zero(model)
            if accumulates:
                with run.no_sync(optimizer) if skips else contextlib.nullcontext():
                    make_pass(model, x * 2, y)
            make_pass(model, x, y)
            optimizer.step()
        return model

    return script


@on_ranks("3-sim", slow=["2-mpi", "3-shm", "2-gpu"])
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 32), marks=pytest.mark.slow)], ids=str
)
def test_random_failures(seeds):
    strict()  # after torch.compile, skipped batches would look like reading ahead
    for seed in seeds:
        with case(seed):
            assert_trains_as_one(random_script(seed), shard=seed % 4 == 0)


def masked_batches(run, size=9):
    model = run.build(layers)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
    labels = run.whole(18, 6).argmax(-1)
    labels[3::9] = -100  # in the second rank's share of 9
    dataset = data.TensorDataset(run.whole(18, 6), labels)
    for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(dataset, size):
        optimizer.zero_grad()
        yield model, optimizer, x, y


@on_ranks("3-shm")
@pytest.mark.parametrize("goes_on", [False, True], ids=["then a step", "then another pass"])
@pytest.mark.parametrize("others", ["repeat it", "are told", "are not told"])
def test_a_local_pass_that_one_rank_has_to_repeat(others, goes_on):
    def script(run):
        for model, optimizer, x, y in masked_batches(run):
            repeats = not run.alone and dpl.rank() == 1
            with run.no_sync(optimizer):
                with contextlib.suppress(MemoryError):
                    make_pass(model, x, y, 0 if repeats else None)
                if others != "are not told" and not run.alone:
                    has_failed = dpl.allreduce(torch.tensor(repeats), "max")
                    repeats = has_failed if others == "repeat it" else repeats
                if repeats:
                    optimizer.zero_grad()
                    make_pass(model, x, y)
                if goes_on:
                    make_pass(model, x, y.where(x[:, 0] < 1, -100))
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_rank_with_no_samples_skips_a_pass_that_the_others_repeat():
    def script(run):
        for model, optimizer, x, y in masked_batches(run, size=2):
            if run.alone or dpl.rank() < 2:
                with contextlib.suppress(MemoryError):
                    make_pass(model, x, y, None if run.alone else 0)
                optimizer.zero_grad()
                make_pass(model, x, y)
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-sim", slow=["2-mpi", "3-shm", "2-gpu"])
@pytest.mark.parametrize("others_fail", [True, False])
def test_a_rank_at_weight_0_skips_its_pass_after_one_has_failed(others_fail):
    def script(run):
        model = run.build(layers)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        for step, counts in enumerate([[3, 2, 2], [0, 4, 3], [3, 2, 2]] * 2):
            x, fails = run.batch(counts), step % 3 == 1 and not run.alone
            if fails and (others_fail or run.is_first):
                with pytest.raises(MemoryError):
                    ones = x.new_ones(2, 6)
                    make_pass(model, ones, ones.argmax(-1), step // 3)
            optimizer.zero_grad()
            if run.takes_part(counts):
                make_pass(model, x, x.argmax(-1))
            optimizer.step()
        return model

    assert_trains_as_one(script)


def repeating_with_other_labels(failing_ranks):
    def script(run):
        for model, optimizer, x, y in masked_batches(run):
            if not run.alone and dpl.rank() in failing_ranks:
                with pytest.raises(MemoryError):
                    masked = y.index_fill(0, torch.arange(dpl.rank()), -100)
                    make_pass(model, x, masked, DEPTH - 1 if run.is_first else 0)
                optimizer.zero_grad()
                time.sleep(0.1 * dpl.rank())  # meanwhile, its buckets that have left make rounds
            make_pass(model, x, y)
            optimizer.step()
        return model

    return script


@on_ranks("3-mpi")
def test_a_pass_that_is_repeated_with_another_mask_has_new_counts():
    assert_trains_as_one(repeating_with_other_labels(range(3)))
    with warned_on_some_rank("repeats a pass that has raised"):
        repeating_with_other_labels([2])(Together({}))
