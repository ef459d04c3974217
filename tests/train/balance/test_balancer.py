"""Under balance=True the shares follow the ranks' speeds, and training stays that of one process.

The clock is one that only the tests advance.
"""

import contextlib
import itertools
import pickle
import resource
from unittest import mock

import psutil
import pytest
import torch
from torch.utils import data

import dpl
from dpl.comm import world
from dpl.comm.engine.operation import Header, Operation
from dpl.train.balance import memory, stopwatch
from support import cuda_mock, loops, text
from support.oracle import Together, assert_trains_as_one, prepared
from support.ranks import ON_MOCKS, on_ranks
from support.sharded import SGD, Sharded, process_group
from support.told import warned_once


class Clock(contextlib.ExitStack):
    def __init__(self, slow_rank=0, has_room=True):
        super().__init__()
        self.now, self.slow_rank, self.sizes = 0.0, slow_rank, []
        self.enter_context(mock.patch.object(stopwatch, "time", self))
        if has_room:  # whatever this machine has
            self.enter_context(mock.patch.object(memory, "headroom", lambda _: 9))

    def perf_counter(self):
        return self.now

    def work(self, amount):
        self.now += amount * (2 if dpl.rank() == self.slow_rank else 1)

    def loss(self, model, batch):
        self.sizes.append(len(batch[0]))
        self.work(len(batch[0]))
        return loops.loss_of(model, batch)

    def shares(self, step):
        return dpl.allgather_object(self.sizes[step])


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = data.get_worker_info()
        # The first worker runs out early.
        ends = [0, 200, None] if worker else [0, None]
        return itertools.islice(self.samples, *ends[worker.id if worker else 0 :][:2])


SLOW_SOURCES = "workers", "unlike workers", "ahead", "thread", "stream", "stream workers"


@on_ranks("3-shm")
@pytest.mark.parametrize(
    "source", ["plain", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_SOURCES)]
)
def test_shares_follow_the_speeds_and_again_after_they_change(source):
    workers = dpl.rank() if "unlike" in source else 2 * ("workers" in source)

    def script(run):
        model, optimizer = loops.learner(run)
        samples, clock.sizes = list(loops.pairs(run, 20 * 30 + 2)), []
        options = {} if run.alone else {"balance": True, "num_workers": workers}
        if "stream" in source:
            samples, options["num_workers"] = Stream(samples), workers
        loader = loops.load(run, samples, 20, **options)
        for clock.slow_rank in 0, 2:
            read = loops.READERS.get(source, iter)
            loops.fit(model, optimizer, read(loader), clock.loss)
        return model

    with Clock() as clock:
        assert_trains_as_one(script)
    assert [clock.shares(n) for n in (0, 29, 60)] == [[7, 7, 6], [4, 8, 8], [8, 8, 4]]
    if source == "plain":
        assert [clock.shares(n) for n in (4, 5)] == [[7, 7, 6], [4, 8, 8]]


@on_ranks("3-shm")
def test_waits_do_not_count_and_no_round_is_added():
    def loss(model, batch):
        def wait(*_):
            clock.now += 100 * dpl.rank()

        scheduler.run(Operation(Header("test", "wait"), wait))
        return clock.loss(model, batch)

    run, scheduler, rounds = Together({}), world.scheduler_of(None), []
    model, optimizer = loops.learner(run)
    for balance in False, False, True:
        loader = loops.load(run, loops.pairs(run, 210), 21, balance=balance)
        with Clock(slow_rank=None) as clock:
            before = scheduler.rounds.entered
            loops.fit(model, optimizer, loader, loss)
        rounds.append(scheduler.rounds.entered - before)
        assert clock.sizes == [7] * 10
    assert rounds[1] == rounds[2] and scheduler.around_wait is None


@on_ranks("3-shm", slow=("2+1",))
def test_gather_filler_and_resuming_on_fewer_ranks():
    run, pair, options = Together({}), dpl.new_group([0, 1]), {"balance": True, "multiple_of": 2}
    model, optimizer = loops.learner(run)
    samples = data.StackDataset(loops.pairs(run, 164), range(164))
    loader, seen = dpl.DataLoader(samples, 20, **options), []
    with Clock() as clock:
        for number, (batch, indices) in enumerate(loader):
            loops.fit(model, optimizer, [batch], clock.loss)
            seen += loader.gather(indices).tolist()
            if number == 6:
                saved = loader.state_dict(), pickle.dumps(loader)
    assert seen == list(range(164))
    assert [clock.shares(n) for n in (0, 7, 8)] == [[8, 6, 6], [4, 8, 8], [2, 2, 2]]
    assert loader.samples == 2 * (dpl.rank() < 2)
    copy = pickle.loads(saved[1])
    copy.load_state_dict(saved[0])
    assert [n for _, own in copy for n in copy.gather(own).tolist()] == seen[140:]
    if dpl.rank() < 2:
        with pytest.raises(ValueError, match="needs the whole job"):
            dpl.DataLoader(samples, 20, group=pair, **options)
        resumed = dpl.DataLoader(samples, 20, group=pair)
        resumed.load_state_dict(saved[0])
        assert [n for _, own in resumed for n in resumed.gather(own).tolist()] == seen[140:]


@on_ranks("3-shm")
@pytest.mark.parametrize("kind", ["shares", "microbatches"])
def test_no_pass_outgrows_a_ranks_memory(kind):
    """Rank 1 is as fast as rank 2, but has no room for more than it began with."""
    run = Together({})
    model, optimizer = loops.learner(run)
    samples, limits = loops.pairs(run, 300), resource.getrlimit(resource.RLIMIT_AS)
    with Clock(has_room=dpl.rank() != 1) as clock:
        if dpl.rank() == 1:
            now = psutil.Process().memory_info()
            clock.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
            resource.setrlimit(resource.RLIMIT_AS, (int(now.vms * 1.15), limits[1]))
        if kind == "shares":
            loops.fit(model, optimizer, dpl.DataLoader(samples, 30, balance=True), clock.loss)
        else:
            text.fit(model, optimizer, dpl.MicrobatchLoader(samples, 30, balance=True), clock.loss)
    assert clock.shares(-1) == ([7, 10, 13] if kind == "shares" else [6, 6, 12])


@pytest.mark.slow
@on_ranks("1", "3-shm")
@pytest.mark.parametrize("given", [None, 5])
def test_with_lengths_the_cost_of_a_pass_is_learned(given):
    ends = []

    def loss(model, part):
        assert part.numel() <= 200 or clock is None
        if clock:
            clock.work(30 + part.numel() * (1 + part.shape[1] / 4096))
        return text.token_loss(model, part)

    def script(run):
        nonlocal clock
        model, optimizer = prepared(run, text.language_model, SGD)
        options = {"balance": True, "pass_cost": given, "max_tokens": 200}
        loader = text.microbatches(run, text.sentences(60) * 24, 60, **options)
        with Clock() as running:
            clock = None if run.alone else running
            for batch in loader:
                text.fit(model, optimizer, [batch], loss)
                ends.append(running.now)
        assert run.alone or loader._planner._limits.pass_cost == pytest.approx(given or 30)
        return model

    clock = None
    assert_trains_as_one(script, 1e-8)
    seconds = dpl.allgather_object(ends[-1] - ends[-2])
    assert given or max(seconds) < 1.25 * min(seconds)


@on_ranks("2-gpu")
def test_on_a_gpu_the_host_does_not_wait_for_the_times():
    def script(run):
        model, optimizer = loops.learner(run)
        options = {} if run.alone else {"balance": True, "pin_memory": True}
        loader = loops.load(run, loops.pairs(run, 160), 8, **options)
        for number, batch in enumerate(loader):
            batch = [each.to(run.device, non_blocking=True) for each in batch]
            before = cuda_mock.counts().get("sync", 0) if ON_MOCKS else 0
            optimizer.zero_grad()
            loops.loss_of(model, batch).backward()
            assert not ON_MOCKS or number < 3 or cuda_mock.counts().get("sync", 0) == before
            optimizer.step()
            torch.cuda.synchronize()
        if not run.alone:
            assert len(loader._balancer._laps) < 2 and loader._balancer._newest.most[0] >= 4
        return model

    assert_trains_as_one(script)


@pytest.mark.slow
@on_ranks("3-shm")
def test_under_fully_shard_it_says_that_it_has_no_effect():
    with process_group(), warned_once("no effect under fully_shard"):
        run = Sharded()
        loops.fit(*loops.learner(run), dpl.DataLoader(loops.pairs(run, 12), 6, balance=True))


@on_ranks("3-shm")
def test_shares_microbatches_and_filler_are_multiples():
    sizes = [len(share) for share in dpl.DataLoader(range(28), 12, multiple_of=4)]
    assert sizes == [4, 4, 4]
    for limits in {"microbatch_size": 5}, {"lengths": range(67), "max_tokens": 300}:
        loader = dpl.MicrobatchLoader(range(67), 32, multiple_of=2, **limits)
        sizes = dpl.allgather_object([len(part) for batch in loader for part in batch])
        assert sum(map(sum, sizes)) == 67
        assert sum(size % 2 for own in sizes for size in own) == 1


@on_ranks("1")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multiple_of": 0}, "1 or more"),
        ({"multiple_of": 1.5}, "integer"),
        ({"balance": "yes"}, "True or False"),
        ({"balance": True, "split": False}, "the script has chosen them"),
        ({"multiple_of": 2, "split": False}, "the script has chosen them"),
        ({"multiple_of": 4, "microbatch_size": 3}, "below multiple_of=4"),
        ({"multiple_of": 2, "lengths": [1, 5, 2], "max_tokens": 8}, "hold it with multiple_of=2"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dpl.MicrobatchLoader(range(3), 2, **options)
