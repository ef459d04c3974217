"""A buffer that loses something by being copied is named, and one that is a rank's own is kept."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD

import dpl
from support.oracle import Together, assert_trains_as_one, mlp, prepared, train
from support.ranks import on_ranks
from support.told import refused, warned_once


class Counting(nn.Module):
    def __init__(self, total=lambda value: value, first=0, persistent=True):
        super().__init__()
        self.register_buffer("sums", torch.zeros(6).double(), persistent=persistent)
        self.register_buffer("calls", torch.tensor(0))
        self.total, self.first = total, first

    def forward(self, x):
        self.calls += 1
        if self.calls > self.first:
            self.sums = self.sums + self.total(x.sum(0))
        return x - self.sums / 100


def with_layer(*args, **kwargs):
    return lambda: nn.Sequential(Counting(*args, **kwargs), mlp())


@on_ranks("3-shm")
def test_training_goes_on_after_the_last_buffer_is_removed():
    def script(run):
        model, optimizer = prepared(run)
        prune.l1_unstructured(model[0], "weight", 0.3)
        train(run, model, optimizer, 3)
        prune.remove(model[0], "weight")
        train(run, model, optimizer, 3)
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm", slow=["2-mpi"])
@pytest.mark.parametrize("first", [0, 9])
def test_a_buffer_that_differs_is_named_once(first):
    run = Together({})
    with warned_once(r"buffer 0.sums differs between the ranks\. .*names=\['0.sums'\].*allreduce"):
        train(run, *prepared(run, with_layer(first=first)), steps=12)


@on_ranks("3-shm")
def test_summed_over_the_ranks_it_matches():
    def script(run):
        return train(run, *prepared(run, with_layer(torch.clone if run.alone else dpl.allreduce)))

    assert_trains_as_one(script)


@on_ranks("3-shm")
@pytest.mark.parametrize("way", ["names", "tensor", "argument", "not persistent"])
def test_a_ranks_own_buffer_survives_steps_a_second_wrap_and_a_join(way):
    run = Together({"buffers": "local"} if way == "argument" else {})
    model = run.build(with_layer(persistent=way != "not persistent"))
    if way == "names":
        dpl.local(model, names=["0.sums"])
    elif way == "tensor":
        dpl.local(model[0].sums)
    seen = []
    model[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].sum(0)))
    train(run, model, run.wrap(SGD(model.parameters()), model))
    optimizer = run.wrap(SGD(model.parameters()), model)
    with dpl.join():
        train(run, model, optimizer, 1 + dpl.rank())
    torch.testing.assert_close(model[0].sums, sum(seen))


@on_ranks("3-shm")
def test_the_first_wrap_copies_even_those():
    model = nn.Linear(1, 1)
    model.register_buffer("projection", torch.tensor(dpl.rank()), persistent=False)
    model.register_buffer("start", torch.tensor(dpl.rank()))
    dpl.DistributedOptimizer(SGD(model.parameters()), model, buffers="local")
    assert model.projection == model.start == 0


@on_ranks("3-shm")
@pytest.mark.parametrize("persistent", [True, False])
def test_a_cache_that_grows_on_one_rank(persistent):
    run = Together({})
    model, optimizer = prepared(run)
    model[2].register_buffer("table", torch.ones(3 + (dpl.rank() == 1)), persistent=persistent)
    if not persistent:
        train(run, model, optimizer)
        assert len(model[2].table) == 3 + (dpl.rank() == 1)
        return
    with pytest.raises(dpl.MismatchError, match=r"(?s)rank 1: 2.table, \(4,\).*persistent=False"):
        train(run, model, optimizer)


class Router(nn.Linear):
    def __init__(self):
        super().__init__(6, 3, dtype=torch.float64)
        self.register_buffer("counts", torch.zeros(6).double())

    def forward(self, x):
        self.counts += (x > 0).sum(0)
        return super().forward(x)


@on_ranks("3-shm")
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_step_hooks_see_each_ranks_own_buffers(when, shard):
    def script(run):
        def use_counts(*_):
            counts = model.counts if run.alone else dpl.allreduce(model.counts, "sum")
            model.weight.data += 0.01 * counts
            model.counts.zero_()

        model, optimizer = prepared(run, Router, SGD)
        getattr(optimizer, f"register_step_{when}_hook")(use_counts)
        return train(run, model, optimizer)

    assert_trains_as_one(script, shard=shard)


@on_ranks("3-shm")
def test_with_a_step_hook_on_one_rank_the_buffers_are_still_copied_and_compared():
    model, optimizer = prepared(run := Together({}), Router, SGD)
    if dpl.rank() == 1:
        optimizer.register_step_post_hook(lambda *_: None)
    with warned_once("buffer counts differs"), dpl.join():
        train(run, model, optimizer, steps=2 + dpl.rank())
    assert torch.equal(model.counts, dpl.broadcast(model.counts.clone(), 0))
    with refused("buffer counts differs"):
        train(run, *prepared(run, Router, SGD))
