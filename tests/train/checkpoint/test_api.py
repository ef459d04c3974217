import os
import random
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dpl
from support import oracle
from support.ranks import on_ranks
from support.resumable import STORES, names_in, save_and_load

# Written by two ranks: `train(objects(), stop=6)`, then saved with step=6. Never write it again.
VERSION_1 = Path(__file__).with_name("checkpoint_version_1.pt")
SAMPLES = torch.linspace(-9, 9, 14 * 4, dtype=torch.float64).view(14, 4).sin()


def network(dropout):
    layers = nn.Linear(4, 5), dpl.SyncBatchNorm(5), nn.Dropout(dropout), nn.Linear(5, 1)
    return nn.Sequential(*layers).double()


def objects(dropout=0.0, group=None):
    model = dpl.convert_sync_batchnorm(network(dropout), group=group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4)
    dpl.DistributedOptimizer(optimizer, model, max_grad_norm=1.0, group=group)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], gamma=0.5),
        "loader": dpl.DataLoader(SAMPLES, 4, shuffle=True, seed=0, group=group),
    }


def train(parts, step=0, stop=None, noise=0.0):
    """Three epochs of four steps."""
    model, optimizer, scheduler, loader = parts.values()
    for _ in range(loader.epoch, 3):
        for x in loader:
            optimizer.zero_grad()
            target = x[:, :1] + noise * (random.random() + np.random.randn())
            (model(x) - target).square().mean().backward()
            optimizer.step()
            if (step := step + 1) == stop:
                return parts
        scheduler.step()
    return parts


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def seen_by_rank_0_alone(path):
    return path if dpl.rank() == 0 else path.with_name("nowhere") / path.name


@on_ranks("2-shm", "3-mpi")
def test_resumes_bit_for_bit_at_any_step(tmp_path):
    path = seen_by_rank_0_alone(tmp_path / "run.pt")
    seed(dpl.rank())
    expected = train(objects(dropout=0.3), noise=0.1)["model"].state_dict()
    for stop in 1, 4, 6, 9:
        seed(dpl.rank())
        dpl.save(path, step=stop, **train(objects(dropout=0.3), stop=stop, noise=0.1))
        seed(99)
        parts = objects(dropout=0.3)
        assert dpl.load(path, **parts) == {"step": stop}
        train(parts, stop, noise=0.1)
        assert_close(parts["model"].state_dict(), expected, rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == [tmp_path / "run.pt"]


@on_ranks("2-shm", "3-shm")
def test_version_1_resumes_on_any_number_of_ranks():
    alone = [dpl.new_group([rank]) for rank in range(dpl.size())][dpl.rank()]
    expected = train(objects(group=alone))["model"].state_dict()
    for group in None, alone:
        parts = objects(group=group)
        assert dpl.load(VERSION_1, **parts) == {"step": 6}
        assert_close(train(parts, 6)["model"].state_dict(), expected)


@on_ranks("3-shm")
def test_a_new_rank_draws_as_rank_0_only_if_the_script_seeds_them_alike():
    seed(0)
    random.seed(dpl.rank())
    dpl.load(VERSION_1)
    first, _, new = dpl.allgather_object((np.random.rand(), random.random()))
    assert new[0] == first[0] != np.random.RandomState(0).rand()
    assert new[1] == random.Random(2).random() != first[1]


@on_ranks("2-shm")
def test_plain_torch_reads_the_file(tmp_path):
    parts = train(objects(), stop=2)
    parts["optimizer"].param_groups[0]["lr"] = np.float64(0.25)
    values = {
        "best": np.float32(0.5),
        "notes": {np.str_("sizes"): [(1, np.int64(2))]},
        "scaler": None,
    }
    dpl.save(tmp_path / "run.pt", **parts, **values)
    contents = torch.load(tmp_path / "run.pt", weights_only=True)
    assert (contents["dpl"]["version"], len(contents["dpl"]["random"])) == (4, 2)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1))
    optimizer = torch.optim.AdamW(model.double().parameters())
    model.load_state_dict(contents["model"])
    optimizer.load_state_dict(contents["optimizer"])
    assert_close(model.state_dict(), parts["model"].state_dict(), rtol=0, atol=0)
    assert_close(optimizer.state_dict(), parts["optimizer"].state_dict(), rtol=0, atol=0)
    assert dpl.load(tmp_path / "run.pt", model=model, scaler=None) == values


@on_ranks("3-shm", "3-sim")
@pytest.mark.parametrize("shard", [False, True])
def test_state_dict_gives_rank_0_the_one_process_state(shard):
    def trained(run):
        model, optimizer = oracle.prepared(run, shard=shard)
        return oracle.train(run, model, optimizer), optimizer

    expected = [each.state_dict() for each in trained(oracle.Alone(dpl.size()))]
    model, optimizer = map(dpl.state_dict, trained(oracle.Together({})))
    if dpl.rank():
        assert model is optimizer is None
    else:
        assert_close(model, expected[0], check_device=False)
        assert_close(optimizer["state"], expected[1]["state"], check_device=False)
        assert optimizer["param_groups"] == expected[1]["param_groups"]


@on_ranks("3-shm")
def test_state_dict_says_what_is_wrong():
    _, optimizer = oracle.prepared(oracle.Together({}), shard=True)
    with pytest.raises(TypeError, match=r"with state_dict\(\), not a dict"):
        dpl.state_dict({})
    with pytest.raises(dpl.MismatchError, match=r"rank 0: state_dict\(\) at .*test_api"):
        dpl.state_dict(optimizer) if dpl.rank() == 0 else dpl.barrier()


@on_ranks("2-shm")
def test_drifted_weights_are_not_saved(tmp_path):
    parts = objects()
    parts["model"][0].bias.data += dpl.rank()
    with pytest.raises(dpl.MismatchError, match=r"0\.bias"):
        dpl.save(tmp_path / "run.pt", **parts)
    assert not list(tmp_path.iterdir())


@on_ranks("2-shm")
def test_every_rank_gets_the_error(tmp_path):
    class Broken:
        def state_dict(self):
            raise KeyError("no state")

    path = seen_by_rank_0_alone(tmp_path / "run.pt")
    assert dpl.load(path, missing_ok=True, model=nn.Linear(1, 1)) == {}
    with pytest.raises(FileNotFoundError, match=r"run\.pt"):
        dpl.load(path)
    with pytest.raises(OSError, match="not a regular file"):
        dpl.save(tmp_path)
    with pytest.raises(KeyError, match="no state"):
        dpl.save(path, thing=Broken())
    with pytest.raises(dpl.MismatchError, match="name1"):
        dpl.save(path, **{f"name{dpl.rank()}": 1})
    with pytest.raises(ValueError, match="'dpl' is taken"):
        dpl.save(path, dpl=1)
    with pytest.raises(TypeError, match="cannot restore 'step' in place"):
        dpl.load(VERSION_1, step=0)
    with pytest.raises(dpl.DplError, match=r"no entry 'net'.*'model'"):
        dpl.load(VERSION_1, net=nn.Linear(1, 1))
    with pytest.raises(dpl.DplError, match="'model' does not fit"):
        dpl.load(VERSION_1, model=nn.Linear(1, 1))
    if dpl.rank() == 0:
        path.write_bytes(VERSION_1.read_bytes()[:-100])
    with pytest.raises(dpl.DplError, match=r"run\.pt is damaged"):
        dpl.load(path, missing_ok=True)
    if dpl.rank() == 0:
        torch.save({"dpl": {"version": 5}}, path)
    with pytest.raises(dpl.DplError, match="upgrade dpl"):
        dpl.load(path)


@on_ranks("3-shm")
def test_saving_on_rank_0_alone_says_that_all_must_call(tmp_path):
    parts = objects()
    with pytest.raises(dpl.MismatchError, match=r"(?s)rank 0: save.*`if rank == 0:`") as caught:
        dpl.save(tmp_path / "run.pt", **parts) if dpl.rank() == 0 else train(parts)
    assert caught.value.ranks == (0,)
    assert not any(tmp_path.iterdir())


@on_ranks("2-shm")
def test_the_bare_optimizer_of_a_stage_is_refused(tmp_path):
    pipe = dpl.Pipeline([nn.Linear(2, 2), nn.Linear(2, 1)], nn.MSELoss(), microbatches=1)
    for call in dpl.save, dpl.load:
        with pytest.raises(ValueError, match="'optimizer' holds the state of one stage only"):
            call(tmp_path / "run.pt", model=pipe, optimizer=torch.optim.SGD(pipe.parameters()))


@on_ranks("2-shm")
def test_the_home_folder_is_expanded_and_a_dangling_link_is_no_missing_file(tmp_path):
    with mock.patch.dict(os.environ, HOME=str(tmp_path)):
        for store in STORES:
            assert save_and_load(store, Path("~"), {}, {}, step=1) == {"step": 1}
    assert names_in(tmp_path) == ["run", "run.pt"]
    if dpl.rank() == 0:
        (tmp_path / "disk").symlink_to("not mounted")
    for path in tmp_path / "disk", tmp_path / "disk" / "run":
        for call in partial(dpl.load, missing_ok=True), dpl.Checkpointer:
            with pytest.raises(FileNotFoundError, match="a link to not mounted"):
                call(path)
