import contextlib
import functools
import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import dpl
from dpl.train.weighting import weights
from support.loader_datasets import (
    ByEpoch,
    DatasetByEpoch,
    Noise,
    Stream,
    StreamByEpoch,
    give_worker_its_part,
    with_pid,
)
from support.oracle import assert_trains_as_one, mean_loss, mlp
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def whole_batches(loader):
    return [loader.gather(batch).tolist() for batch in loader]


def plain_batches(*arguments, **options):
    return [batch.tolist() for batch in data.DataLoader(*arguments, **options)]


def weight():
    return tuple(weights.current(None)[:2])


def same_on_all_ranks(value):
    return all(other == value for other in dpl.allgather_object(value))


def seed_by_rank():
    torch.manual_seed(dpl.rank())
    random.seed(dpl.rank())
    np.random.seed(dpl.rank())


def alone():
    return [dpl.new_group([rank]) for rank in range(dpl.size())][dpl.rank()]


class GlobalShuffle:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        order = list(range(20))
        self.shuffle(order)
        yield from order


@on_ranks("2-shm", "3-mpi")
def test_shares_make_up_the_plain_batches():
    sizes = itertools.product((0, 1, 2, 7, 12), (1, 2, 5, 20), (False, True), (range, Stream))
    for length, batch_size, drop_last, kind in sizes:
        for scaling, factor in ("strong", 1), ("weak", dpl.size()):
            loader = dpl.DataLoader(kind(length), batch_size, drop_last=drop_last, scaling=scaling)
            expected = plain_batches(range(length), batch_size * factor, drop_last=drop_last)
            assert whole_batches(loader) == expected
            assert len(loader) == len(expected)


@on_ranks("3-shm")
def test_average_is_that_of_the_whole_batch_and_iterating_is_silent():
    values = torch.randn(12, dtype=torch.float64)
    for batch_size in 1, 2, 5:
        loader = dpl.DataLoader(values, batch_size)
        for share, whole in zip(loader, values.split(batch_size), strict=True):
            assert weight() == (loader.samples, len(whole))
            assert len(share) == max(loader.samples, 1)
            torch.testing.assert_close(dpl.average(share.mean()), whole.mean())
    with torch.random.fork_rng():
        list(data.DataLoader(values, 5))  # which draws one number
        before, state = dpl.stats(), torch.get_rng_state()
    assert len(list(dpl.DataLoader(values, 5, shuffle=True))) == 3
    assert dpl.stats() == before
    assert torch.equal(torch.get_rng_state(), state)


@on_ranks("2-shm", "3-shm")
def test_order_depends_on_seed_and_epoch_alone():
    seed_by_rank()
    loader = dpl.DataLoader(range(23), 5, shuffle=True, seed=3)
    single = dpl.DataLoader(range(23), 5, shuffle=True, seed=3, group=alone())
    epochs = [whole_batches(loader) for _ in range(3)]
    assert epochs == [[batch.tolist() for batch in single] for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    assert all(sorted(itertools.chain(*epoch)) == list(range(23)) for epoch in epochs)
    assert whole_batches(dpl.DataLoader(range(23), 5, shuffle=True, seed=4)) != epochs[0]
    loader.set_epoch(1)
    assert whole_batches(loader) == epochs[1]


@on_ranks("3-shm")
def test_random_samplers_and_streams_agree_under_different_seeds():
    seed_by_rank()
    own = torch.Generator().manual_seed(5)
    loaders = [
        dpl.DataLoader(range(20), 6, sampler=sampler)
        for sampler in (
            data.RandomSampler(range(20)),
            data.RandomSampler(range(20), generator=own),
            data.WeightedRandomSampler(range(1, 21), 20, replacement=False),
            GlobalShuffle(random.shuffle),
            GlobalShuffle(np.random.shuffle),
        )
    ]
    batches = data.BatchSampler(data.SubsetRandomSampler(range(20)), 6, False)
    loaders += [dpl.DataLoader(range(20), batch_sampler=batches)]
    loaders += [dpl.DataLoader(Stream(20, shuffle=True), 6)]
    for loader in loaders:
        first, second = whole_batches(loader), whole_batches(loader)
        assert sorted(itertools.chain(*first)) == list(range(20))
        assert first != second
        loader.set_epoch(0)
        assert whole_batches(loader) == first
    drawn = torch.rand(()), random.random(), np.random.rand()
    seed_by_rank()
    for _ in range(3 * len(loaders)):
        iter(data.DataLoader([]))
    assert drawn == (torch.rand(()), random.random(), np.random.rand())


@on_ranks("3-shm")
def test_batch_samplers_and_collate_fn():
    batches = [[4, 0, 1, 2], [3], [5, 6], [7, 8, 9]]
    loader = dpl.DataLoader(range(10), batch_sampler=batches)
    assert (whole_batches(loader), len(loader)) == (batches, 4)
    weak = dpl.DataLoader(range(10), batch_sampler=batches, scaling="weak")
    assert (whole_batches(weak), len(weak)) == ([[4, 0, 1, 2, 3, 5, 6], [7, 8, 9]], 2)
    assert next(iter(weak)).tolist() == batches[dpl.rank()]
    words = dpl.DataLoader({"a": "x", "b": "y"}, 6, sampler="aabbab", collate_fn="".join)
    assert list(words) == [["xx", "yy", "xy"][dpl.rank()]]
    endless = dpl.DataLoader(range(4), 3, sampler=itertools.cycle(range(4)))
    assert [endless.gather(x).tolist() for x in itertools.islice(endless, 2)][1] == [3, 0, 1]


@on_ranks("3-shm")
def test_a_group_shares_among_its_own_ranks():
    group = dpl.new_group([0, 2])
    if dpl.rank() != 1:
        loader = dpl.DataLoader(range(5), 5, group=group)
        for batch in loader:
            assert batch.tolist() == [[0, 1, 2], [3, 4]][dpl.rank(group)]
            assert loader.gather(batch).tolist() == [0, 1, 2, 3, 4]
            assert dpl.average(batch.double().mean(), group=group) == 2
            assert weight() == (1, 3)


@on_ranks("2-shm")
def test_earlier_weights_return():
    def loader(size):
        return dpl.DataLoader(range(4 * size), 2 * size)

    dpl.set_weight(7)
    for _ in loader(1):
        dpl.set_weight(9)
        for _ in loader(2):
            assert weight() == (2, 4)
            break
        assert weight() == (9, 18)
    assert weight() == (7, 14)
    with pytest.raises(KeyError):
        for _ in loader(1):
            raise KeyError
    assert weight() == (7, 14)
    for order in itertools.permutations(range(3)):
        open_ones = {size: iter(loader(size + 1)) for size in range(3)}
        for size in 0, 1, 2, 0:
            next(open_ones[size])
        for size in order:
            assert weight()[0] == 1 + next(s for s in (0, 2, 1) if s in open_ones)
            del open_ones[size]
        assert weight() == (7, 14)
    for _ in dpl.DataLoader(range(4), 2, auto_weight=False):
        assert weight() == (7, 14)
    for _ in dpl.DataLoader(range(4), 2, auto_weight=False):
        dpl.set_weight(3)
    assert weight() == (3, 6)


@on_ranks("2-shm")
def test_an_iteration_may_outlast_the_engine():
    batches = iter(dpl.DataLoader(range(8), 4))
    next(batches)
    dpl.shutdown()
    dpl.init()
    dpl.set_weight(5)
    batches.close()
    assert weight() == (5, 10)


@on_ranks("2-shm")
@pytest.mark.parametrize(
    ("start", "persistent"),
    [("fork", False), ("fork", True), pytest.param("forkserver", True, marks=pytest.mark.slow)],
)
def test_workers(start, persistent):
    """From Python 3.14 on, workers come from a fork server unless the script says otherwise."""
    options = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": start}
    loader = dpl.DataLoader(range(11), 4, shuffle=True, seed=0, **options)
    without = dpl.DataLoader(range(11), 4, shuffle=True, seed=0)
    assert torch.equal(next(iter(loader)), next(iter(without)))
    assert whole_batches(loader) == whole_batches(without)

    noise = dpl.DataLoader(Noise(), 4, seed=0, **options)
    epochs = torch.tensor([whole_batches(noise), whole_batches(noise)])
    assert len(epochs.unique()) == epochs.numel()
    assert whole_batches(dpl.DataLoader(Noise(), 4, seed=0)) == epochs[0].tolist()
    noise.load_state_dict({"seed": 0, "epoch": 1, "position": 4, "next_epoch": 2})
    assert whole_batches(noise) == epochs[1, 1:].tolist()

    seed_by_rank()
    options |= {"seed": 0, "worker_init_fn": give_worker_its_part}
    stream = dpl.DataLoader(Stream(13, True), 4, **options)
    first, second = whole_batches(stream), whole_batches(stream)
    assert sorted(itertools.chain(*first)) == list(range(13))
    assert first != second
    stream.load_state_dict({"seed": 0, "epoch": 0, "position": 4, "next_epoch": 1})
    assert whole_batches(stream) == first[1:]


@on_ranks("2-shm")
def test_persistent_workers_persist_and_allow_nesting():
    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": with_pid}
    loader = dpl.DataLoader(range(6), 2, **options)
    first = list(loader)
    assert first[0][1] != os.getpid()
    for batch, expected in zip(loader, first, strict=True):
        assert batch == expected
        assert len(list(loader)) == 3


@on_ranks("2-shm")
@pytest.mark.slow
def test_spawned_workers():
    loader = dpl.DataLoader(range(7), 3, num_workers=1, multiprocessing_context="spawn")
    assert whole_batches(loader) == [[0, 1, 2], [3, 4, 5], [6]]


@on_ranks("3-shm")
def test_state_resumes_anywhere_on_any_number_of_ranks():
    single = alone()
    sampler = data.RandomSampler(range(10), generator=torch.Generator().manual_seed(1))
    for dataset, options in (
        (range(10), {"shuffle": True}),
        (range(10), {"sampler": sampler}),
        (range(10), {"batch_sampler": data.BatchSampler(sampler, 4, False), "batch_size": 1}),
        (Stream(10, shuffle=True), {}),
    ):
        options = {"batch_size": 4, **options}
        loader = dpl.DataLoader(dataset, seed=8, **options)
        seen, states = [], [(0, loader.state_dict())]
        for _ in range(2):
            for batch in loader:
                seen.append(loader.gather(batch).tolist())
                states.append((len(seen), loader.state_dict()))
            states.append((len(seen), loader.state_dict()))
        assert same_on_all_ranks(states)
        for (done, state), sets_epoch in itertools.product(states, (False, True)):
            resumed, rest = dpl.DataLoader(dataset, group=single, **options), []
            resumed.load_state_dict(state)
            for epoch in range(resumed.epoch, 2):
                if sets_epoch:
                    resumed.set_epoch(epoch)
                rest += [batch.tolist() for batch in resumed]
            assert rest == seen[done:]


@on_ranks("2-shm")
def test_state_after_a_break_and_under_weak_scaling():
    loader = dpl.DataLoader(range(12), 2, scaling="weak")
    for _ in loader:
        break
    resumed = dpl.DataLoader(range(12), 3, scaling="weak", group=alone())
    resumed.load_state_dict(loader.state_dict())
    assert whole_batches(resumed) == [[4, 5, 6], [7, 8, 9], [10, 11]]
    assert (len(whole_batches(loader)), loader.epoch) == (3, 2)
    stream = dpl.DataLoader(Stream(12), 3)
    stream.load_state_dict({"seed": 0, "epoch": 0, "position": 4, "next_epoch": 1})
    with pytest.raises(dpl.DplError, match="ends after 4 samples"):
        next(iter(stream))


@on_ranks("1")
def test_numpys_integers_give_the_same_order_as_pythons():
    plain, chosen, loaded = (dpl.DataLoader(range(23), 5, shuffle=True, seed=3) for _ in range(3))
    plain.set_epoch(3)
    chosen.set_epoch(np.int64(3))
    loaded.load_state_dict({key: np.int64(n) for key, n in plain.state_dict().items()})
    for _ in range(2):
        assert whole_batches(chosen) == whole_batches(plain) == whole_batches(loaded)
    assert set(map(type, chosen.state_dict().values())) == {int}


@on_ranks("2-shm")
def test_an_epoch_chosen_during_an_iteration_is_the_next():
    loader = dpl.DataLoader(range(12), 4, shuffle=True)
    first = whole_batches(loader)
    for number, _ in enumerate(loader):
        if number == 0:
            loader.set_epoch(0)
    assert whole_batches(loader) == first


@on_ranks("2-shm")
def test_set_epoch_reaches_samplers_and_datasets():
    workers = {"num_workers": 1, "persistent_workers": True}
    for loader in (
        dpl.DataLoader(range(20), 4, sampler=ByEpoch()),
        dpl.DataLoader(range(20), batch_sampler=data.BatchSampler(ByEpoch(), 4, False)),
        dpl.DataLoader(data.ChainDataset([StreamByEpoch()]), 4),
        dpl.DataLoader(StreamByEpoch(), 4, **workers),
        dpl.DataLoader(data.Subset(DatasetByEpoch(), range(4)), 4, **workers),
    ):
        for epoch in 0, 3, 1:
            loader.set_epoch(epoch)
            assert whole_batches(loader) == [list(range(epoch, epoch + 4))]
    loader = dpl.DataLoader(range(20), 4, sampler=(sampler := ByEpoch()))
    sampler.set_epoch(7)  # a script that tells the sampler itself is not overruled
    assert whole_batches(loader) == whole_batches(loader) == [[7, 8, 9, 10]]


def loaders_out_of_step(**options):
    loader = functools.partial(dpl.DataLoader, **options)
    peeked = loader(range(20), 4, shuffle=True)
    if dpl.rank() == 0:
        next(iter(peeked))
    private = GlobalShuffle(random.Random(dpl.rank()).shuffle)
    split_already = Stream(20)
    split_already.values = split_already.values[dpl.rank() :: dpl.size()]
    return peeked, loader(range(20), 4, sampler=private), loader(split_already, 4)


@on_ranks("2-shm")
def test_gather_refuses_shares_of_different_batches():
    for loader in loaders_out_of_step():
        with pytest.raises(dpl.MismatchError, match="checksum"):
            whole_batches(loader)


@on_ranks("2-shm")
def test_training_refuses_shares_of_different_batches():
    model = torch.nn.Linear(1, 1)
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)

    def train(loader):
        for batch in loader:
            optimizer.zero_grad()
            model(batch.float()[:, None]).mean().backward()
            optimizer.step()

    for auto_weight in True, False:
        loaders = loaders_out_of_step(auto_weight=auto_weight)
        for loader in loaders:
            with pytest.raises(dpl.MismatchError, match="set_epoch"):
                train(loader)
        loaders[0].set_epoch(1)
        train(loaders[0])
    in_order = dpl.DataLoader(range(20), 4)
    if dpl.rank() == 0:
        next(iter(in_order))
    train(in_order)


@on_ranks("3-shm")
def test_training_on_means_over_tokens_accumulated_or_not():
    def script(run, passes):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.5), model)
        dataset = data.TensorDataset(run.whole(17, 4, 6), run.whole(17, 4) > 0)
        if run.alone:
            for x, mask in data.DataLoader(dataset, 4 * passes):
                optimizer.zero_grad()
                mean_loss(model, x[mask]).backward()
                optimizer.step()
            return model
        loader, tokens = dpl.DataLoader(dataset, 4), 0
        for number, (x, mask) in enumerate(loader, 1):  # as in docs/guide/data.md
            count = dpl.set_weight(mask.sum())
            tokens += count
            last = number % passes == 0 or number == len(loader)
            with contextlib.nullcontext() if last else optimizer.no_sync():
                (mean_loss(model, x[mask]) * count).backward()
            if last:
                for parameter in model.parameters():
                    parameter.grad /= tokens
                optimizer.step()
                optimizer.zero_grad()
                tokens = 0
        return model

    for passes in 1, 3:
        assert_trains_as_one(functools.partial(script, passes=passes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scaling": "medium"}, "'strong' or 'weak'"),
        ({"batch_size": None}, "needs a batch_size"),
        ({"weight_fn": len, "auto_weight": False}, "cannot go with"),
        ({"batch_size": 0}, "positive integer"),
        ({"in_order": False}, "different batches"),
        ({"sampler": [0], "shuffle": True}, "mutually exclusive"),
        ({"sampler": data.DistributedSampler(range(4), 2, 0)}, "DistributedSampler"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        dpl.DataLoader(range(4), **options)
