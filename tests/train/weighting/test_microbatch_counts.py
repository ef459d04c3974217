"""A batch's microbatches are one mean over the whole batch's count."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import dpl
from support.loops import learner, strict
from support.losses import (
    IN_PARTS,
    LOSSES,
    TWO_COUNTS,
    assert_all_match,
    samples,
    script,
    tokens,
)
from support.oracle import Together, assert_trains_as_one, case, mlp
from support.ranks import on_ranks
from support.sharded import process_group, shard_layers
from support.told import refused


@on_ranks("3-shm", slow=["1", "2-gpu"])
def test_losses_match_in_microbatches():
    assert_all_match([name for name in LOSSES if name not in TWO_COUNTS], loader=IN_PARTS)


@on_ranks("3-shm", slow=["2-gpu"])
def test_terms_out_of_proportion_are_refused_in_microbatches():
    for name in TWO_COUNTS:
        with refused("different proportions.*weight_fn"):
            script(Together({}), LOSSES[name], loader=IN_PARTS)
    script(Together({}), LOSSES[TWO_COUNTS[0]], loader=IN_PARTS, loss_reduction="mean")


@on_ranks("3-shm", slow=["2+1", "3-sim", "2-gpu"])
@pytest.mark.parametrize("habit", ["zeros", "two batches", "no_sync", "backward"])
def test_counts_in_microbatches_leave_earlier_gradients_alone(habit):
    def script(run):
        model = run.build(mlp)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        losses = []

        def loss_of(part):
            return tokens(model(part[0].to(run.device)), part[1].to(run.device))

        for number, batch in enumerate(
            (data.DataLoader if run.alone else IN_PARTS)(samples(run), 7)
        ):
            accumulates = habit in ("two batches", "no_sync") and number == 0
            if habit == "backward" and not run.alone:
                losses.append(batch.backward(loss_of))
            else:
                is_local = accumulates and habit == "no_sync"
                with run.no_sync(optimizer) if is_local else contextlib.nullcontext():
                    for part in [batch] if run.alone else batch:
                        (loss := loss_of(part)).backward()
                losses += [loss] if habit == "backward" else []
            if not accumulates:
                optimizer.step()
                optimizer.zero_grad(set_to_none=habit != "zeros")
        return model, *losses

    assert_trains_as_one(script)


def normalized():
    return nn.Sequential(mlp(6, 5), nn.BatchNorm1d(4).double(), mlp(5, 3))


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize("local", [False, True])
def test_counts_reach_the_other_ranks_through_batch_norm(local):
    def script(run, loss):
        model, found = run.build(normalized), []
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)

        def loss_of(part):
            return loss(model(part[0].to(run.device)), part[1].to(run.device))

        for batch in (data.DataLoader if run.alone else dpl.MicrobatchLoader)(samples(run), 7):
            optimizer.zero_grad()
            with run.no_sync(optimizer) if local else contextlib.nullcontext():
                found.append(loss_of(batch) if run.alone else batch.backward(loss_of))
            if run.alone:
                found[-1].backward()
            optimizer.step()
        return model, *found

    strict()
    for name in "ignore_index", "a sum over a count", "sum", "a term for each sample":
        with case(name):
            assert_trains_as_one(functools.partial(script, loss=LOSSES[name]))


@on_ranks("3-shm")
def test_a_rank_with_no_sample_takes_part_in_a_teachers_batch_norm():
    def script(run):
        model, optimizer = learner(run)
        torch.manual_seed(0)
        teacher = dpl.local(normalized()) if run.alone else normalized()

        def loss_of(part):
            with torch.no_grad():
                target = teacher(part[0])
            return F.mse_loss(model(part[0]), target)

        for batch in (data.DataLoader if run.alone else dpl.MicrobatchLoader)(samples(run), 7):
            optimizer.zero_grad()
            loss_of(batch).backward() if run.alone else batch.backward(loss_of)
            optimizer.step()
        return model, teacher

    assert_trains_as_one(script)


@on_ranks("2-shm")
def test_a_large_count_does_not_overflow_float16_gradients():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad_dtype = torch.float16
    _optimizer = dpl.DistributedOptimizer(torch.optim.SGD([weight]), nn.ParameterList([weight]))
    for batch in dpl.MicrobatchLoader(torch.zeros(4, 1024, dtype=torch.int64), 4):
        batch.backward(lambda y: F.cross_entropy(256 * weight.expand(y.numel(), 2), y.flatten()))
    assert weight.grad.tolist() == [-128, 128]


@on_ranks("3-shm")
def test_a_gather_with_gradients_needs_the_whole_share_in_one_microbatch():
    def script(run, **options):
        model, optimizer = learner(run)
        dataset = data.Subset(samples(run), range(5, 11))
        gather = (lambda rows: rows) if run.alone else functools.partial(dpl.allgather, grad=True)

        def loss_of(part):
            out = model(part[0])
            return tokens(out - gather(out).mean(0), part[1])

        for batch in (data.DataLoader if run.alone else dpl.MicrobatchLoader)(
            dataset, 6, **options
        ):
            loss_of(batch).backward() if run.alone else batch.backward(loss_of)
            optimizer.step()
        return model

    assert_trains_as_one(script)
    with refused("one microbatch of each rank"):
        script(Together({}), microbatch_size=1)


@pytest.mark.slow
@on_ranks("3-shm")
def test_a_gather_leaves_out_the_microbatches_that_fully_shard_repeats():
    with process_group():
        model = shard_layers(mlp())
        _optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        loader = dpl.MicrobatchLoader(torch.arange(10), 10, microbatch_size=3)
        with torch.no_grad():
            for batch in loader:
                seen = torch.cat(list(batch))
                assert loader.gather(seen).tolist() == loader.gather(seen.tolist()) == [*range(10)]
