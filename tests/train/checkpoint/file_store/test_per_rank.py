"""What is a rank's own is saved for each rank, and what differs unannounced is named."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.testing import assert_close

import dpl
from support.oracle import Together, mean_loss, mlp, prepared, train
from support.ranks import on_ranks
from support.resumable import STORES, save_and_load
from support.told import refused, warned_once

# Written by three ranks: `save_after_two_steps`, with no options. Never write them again.
VERSION_2 = Path(__file__).with_name("checkpoint_version_2.pt")
VERSION_3 = Path(__file__).with_name("checkpoint_version_3.pt")  # likewise
VERSION_4 = Path(__file__).with_name("checkpoint_version_4.pt")  # likewise


def objects(**options):
    """The ranks' heads differ in their number of parameters, and come first in the optimizer."""
    torch.manual_seed(dpl.rank())
    trunk, head = mlp(6, 4), dpl.local(mlp(*[4] * (dpl.rank() % 3 + 1), 1))
    model = nn.Sequential(trunk, nn.BatchNorm1d(4).double(), head)
    optimizer = Adam([*head.parameters(), *model[:2].parameters()], lr=0.05, eps=1e-3)
    dpl.DistributedOptimizer(optimizer, model, buffers="local", batch_norm="local", **options)
    scheduler = dpl.local(torch.optim.lr_scheduler.StepLR(SGD(trunk.parameters()), 1 + dpl.rank()))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def steps(parts, first, last):
    for step in range(first, last):
        x = torch.linspace(step, 40 + dpl.rank(), 30, dtype=torch.float64).view(5, 6).sin()
        parts["optimizer"].zero_grad()
        mean_loss(parts["model"], x).backward()
        parts["optimizer"].step()
    return parts


def save_after_two_steps(path, **options):
    parts = steps(objects(**options), 0, 2)
    dpl.save(path, own=dpl.local(torch.tensor(dpl.rank())), **parts)
    return parts


@on_ranks("3-shm")
@pytest.mark.parametrize("source", ["plain", "sharded", "version 2", "version 3", "version 4"])
def test_each_rank_resumes_with_its_own(source, tmp_path):
    path = tmp_path / "run.pt"
    expected = steps(save_after_two_steps(path, shard=source == "sharded"), 2, 4)
    resumed = objects(shard=source == "sharded")
    resumed["scheduler"].step_size = 99
    kept = {"version 2": VERSION_2, "version 3": VERSION_3, "version 4": VERSION_4}
    assert dpl.load(kept.get(source, path), **resumed) == {"own": dpl.rank()}
    assert resumed["scheduler"].step_size == 1 + dpl.rank()
    assert_close(steps(resumed, 2, 4)["model"].state_dict(), expected["model"].state_dict())
    if dpl.rank() == 0:
        objects_of_rank_0 = torch.load(path, weights_only=True)
        assert objects_of_rank_0["model"].keys() == expected["model"].state_dict().keys()


@on_ranks("2-shm")
def test_another_number_of_ranks_is_warned():
    with warned_once(r"for each of 3 ranks, but this job has 2\. .* left out"):
        assert dpl.load(VERSION_2, **objects())["own"] == dpl.rank()


@on_ranks("4-shm")
def test_a_new_rank_gets_the_part_of_rank_0():
    parts = objects()
    with warned_once(r"for each of 3 ranks, but this job has 4\. .*new ranks get rank 0's"):
        assert dpl.load(VERSION_3, **parts)["own"] == dpl.rank() % 3
    held = dpl.allgather_object(
        (parts["model"].state_dict(), parts["optimizer"].state_dict()["state"])
    )
    assert_close(held[3], held[0], rtol=0, atol=0)


@on_ranks("3-shm")
def test_a_part_that_does_not_fit_one_rank_fails_on_all(tmp_path):
    dpl.save(tmp_path / "run.pt", head=dpl.local(nn.Linear(2, 2)))
    with pytest.raises(dpl.DplError, match=r"'head' does not fit .* weight has the shape \(2, 3\)"):
        dpl.load(tmp_path / "run.pt", head=dpl.local(nn.Linear(2 + (dpl.rank() == 1), 2)))


@on_ranks("3-shm")
def test_local_buffers_survive_a_load_before_wrapping(tmp_path):
    saved, fresh = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    dpl.DistributedOptimizer(SGD(saved.parameters()), saved, buffers="local", batch_norm="local")
    saved.running_mean += dpl.rank()
    dpl.save(tmp_path / "run.pt", model=saved)
    dpl.load(tmp_path / "run.pt", model=fresh)
    dpl.DistributedOptimizer(SGD(fresh.parameters()), fresh, buffers="local", batch_norm="local")
    assert fresh.running_mean.tolist() == [dpl.rank()] * 2


@on_ranks("3-shm")
def test_every_model_is_checked_for_drift(tmp_path):
    run, path = Together({}), tmp_path / "run.pt"
    with refused("0.weight of 'model' differs"):
        dpl.save(path, model=run.build(mlp))
    with warned_once("0.weight of 'model' differs.*DistributedOptimizer"):
        for model in [run.build(mlp)] * 2:
            dpl.save(path, model=model)
    model, optimizer = prepared(run)
    train(run, model, optimizer)
    with warned_once("changed rank 0's alone"):
        dpl.save(path, model=model.float() if dpl.rank() == 0 else model)
    model, optimizer = prepared(run)
    model[2].bias.data += dpl.rank() == 1
    with pytest.raises(dpl.MismatchError, match=r"drifted apart: parameter 2.bias of 'model'"):
        dpl.save(path, model=model)
    if dpl.rank() == 0:
        model.load_state_dict(mlp().state_dict())
    with warned_once("changed rank 0's alone"):
        dpl.save(path, best=model)


@on_ranks("3-shm")
@pytest.mark.parametrize("store", STORES)
def test_groups_that_train_apart_are_each_kept(store, tmp_path):
    group = [dpl.new_group([0, 2]), dpl.new_group([1])][dpl.rank() % 2]

    def trained(steps):
        torch.manual_seed(dpl.rank() + steps)
        model = nn.Linear(2, 2)
        optimizer = dpl.DistributedOptimizer(Adam(model.parameters()), model, group=group)
        for _ in range(steps):
            model(torch.rand(2)).sum().backward()
            optimizer.step()
        return {"model": model, "optimizer": optimizer}

    first, second = trained(2), trained(0)
    save_and_load(store, tmp_path, first, second)
    for name in first:
        assert_close(second[name].state_dict(), first[name].state_dict(), rtol=0, atol=0)
