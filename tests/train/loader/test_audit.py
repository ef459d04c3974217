"""The ranks' datasets are compared, and so is how often each rank reads a loader."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

import dpl
from support.loops import fit, learner, load, loss_of, pairs, strict
from support.oracle import Together, assert_trains_as_one
from support.ranks import on_ranks
from support.told import refused, warned_once


class Transformed(data.Dataset):
    def __init__(self, inner, transform):
        self.inner, self.transform = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return self.transform(x, index), y


def train_on(dataset, **options):
    fit(*learner(Together({})), dpl.DataLoader(dataset, 6, **options))


@on_ranks("3-shm")
def test_datasets_that_certainly_differ_raise():
    whole, rank = pairs(Together({}), 40), dpl.rank()
    drawn = data.random_split(whole, [30, 10], torch.Generator().manual_seed(rank))[0]
    for dataset in drawn, data.ConcatDataset([whole, drawn]), list(whole)[rank::3]:
        with pytest.raises(dpl.MismatchError, match=r"(?s)datasets differ.*loops.py.*split=False"):
            train_on(dataset)
    beside = zip(dpl.DataLoader(drawn, 6), dpl.DataLoader(whole, 6), strict=False)
    with pytest.raises(dpl.MismatchError, match="datasets differ"):
        fit(*learner(Together({})), (second for _, second in beside))
    del beside
    loader = dpl.DataLoader(drawn, 6)
    with pytest.raises(dpl.MismatchError, match="datasets differ"):
        [loader.gather(x) for x, _ in loader]
    strict()
    train_on(data.random_split(whole, [30, 10], torch.Generator().manual_seed(0))[0])
    train_on(list(whole)[rank::3], split=False)


@on_ranks("3-shm")
def test_other_samples_warn_once_from_one_rank():
    own = list(pairs(Together({}), 36))[dpl.rank() :: 3]
    for options in {}, {"sampler": range(12)}, {"num_workers": 1}:
        dpl.shutdown()
        dpl.init()
        model, optimizer = learner(Together({}))
        with warned_once(r"dataset\[i\]\[0\] has other values"):
            fit(
                model,
                optimizer,
                itertools.chain(*(dpl.DataLoader(own, 6, **options) for _ in range(2))),
            )


@on_ranks("3-shm")
def test_labels_that_are_numbered_differently():
    strict()
    dataset = [{"x": torch.full((2,), n), "label": (n + dpl.rank()) % 5} for n in range(30)]
    loader = dpl.DataLoader(dataset, 6)
    with refused(r"dataset\[i\]\['label'\]"):
        [loader.gather(batch["x"]) for batch in loader]


@on_ranks("3-shm")
def test_random_augmentation_is_no_difference():
    strict()
    torch.manual_seed(rank := dpl.rank())
    whole, own = pairs(Together({}), 12), np.random.default_rng(rank)
    for transform in (
        lambda x, _: x + torch.randn(6),
        lambda x, _: x + own.normal(),
        lambda x, index: x + np.random.default_rng([rank, index]).normal(),
        *[lambda x, _: x.flip(0) if own.random() < 0.5 else x] * 5,
    ):
        train_on(Transformed(whole, transform))
    tagged = dpl.DataLoader([(x, rank, f"/disk{rank}/{n}") for n, (x, _) in enumerate(whole)], 6)
    assert sum(len(tagged.gather(x)) for x, _, _ in tagged) == 12


@on_ranks("2-shm")
def test_a_dataset_is_read_a_few_more_times_once_and_draws_nothing():
    reads = []

    def noting(x, index):
        reads.append(index)
        return x + torch.rand(())

    loader = dpl.DataLoader(Transformed(pairs(Together({}), 100), noting), 10)
    torch.manual_seed(1)
    first = torch.cat([x for x, _ in loader])
    loader.set_epoch(0)
    assert torch.equal(torch.cat([x for x, _ in loader]), first)
    assert len(reads) == 2 * 50 + 12


@on_ranks("3-shm")
def test_a_rank_that_evaluates_alone_is_told():
    def script(run, evaluate):
        model, optimizer = learner(run)
        loader, validation = load(run, pairs(run, 12)), pairs(run, 12)
        for _ in range(2):
            fit(model, optimizer, loader)
            with torch.no_grad(), contextlib.suppress(StopIteration):
                evaluate(lambda batches: [loss_of(model, each) for each in batches], validation)
        return model

    def on_rank_1(losses, dataset, kind=dpl.DataLoader, most=None):
        if dpl.rank() == 1:
            losses(itertools.islice(kind(dataset, 4), most))

    strict()
    for fine in (
        lambda losses, dataset: losses(dpl.local(dpl.DataLoader(dataset, 4))),
        functools.partial(on_rank_1, kind=lambda *given: dpl.local(dpl.DataLoader(*given))),
        functools.partial(on_rank_1, kind=data.DataLoader),
        functools.partial(on_rank_1, most=1),
    ):
        assert_trains_as_one(functools.partial(script, evaluate=fine))
    for most in None, 2:
        with refused(r"test_audit.py.*rank 1 alone.*only a share"):
            script(Together({}), functools.partial(on_rank_1, most=most))
        dpl.shutdown()  # it is said once
        dpl.init()
