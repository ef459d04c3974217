"""DTensors are saved whole, and load back under any sharding."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import dpl
from dpl.train.transfer import buffers
from support.oracle import Alone, Together, mlp, prepared, train
from support.ranks import on_ranks
from support.resumable import Keeper
from support.sharded import Sharded, mesh_of, process_group, shard_layers, whole

narrow = partial(mlp, 6, 7, 2, 1)  # some ranks have no rows of the last layers


def resume(path, done, mode, kind=torch.optim.AdamW):
    """On the ranks: goes on after `done` steps, and saves one later, as one process would."""
    alone = Alone(dpl.size())
    plain_model, plain = prepared(alone, narrow, kind)
    train(alone, plain_model, plain, done)
    with process_group(), mock.patch.object(buffers, "BUFFER_BYTES", 100):
        if mode in ("plain", "shard"):
            run = Together({"shard": mode == "shard"})
        else:
            shape = (2, 2) if mode == "hybrid" else (dpl.size(),)
            run = Sharded(partial(shard_layers, mesh=mesh_of(*shape)))
        model, optimizer = prepared(run, narrow, kind)
        run._data = copy.deepcopy(alone._data)
        with torch.no_grad():
            model(torch.ones(6).double())  # leaves the root's parameters unsharded
        dpl.load(path, missing_ok=not done, model=model, optimizer=optimizer)
        train(run, model, optimizer, 1)
        with torch.no_grad():
            model(torch.ones(6).double())
        dpl.save(path, model=model, optimizer=optimizer)
        gathered = {"model": dpl.state_dict(model), "optimizer": dpl.state_dict(optimizer)}
    train(alone, plain_model, plain, 1)
    for saved in () if dpl.rank() else (torch.load(path, weights_only=True), gathered):
        assert {type(each) for each in saved["model"].values()} == {torch.Tensor}
        assert list(saved["model"]) == list(plain_model.state_dict())
        assert_close(saved["model"], plain_model.state_dict())
        assert_close(saved["optimizer"]["state"], plain.state_dict()["state"])
        assert saved["optimizer"]["param_groups"] == plain.state_dict()["param_groups"]


@on_ranks("3-shm", slow=("2-mpi", "2+1-torchrun"))
@pytest.mark.parametrize(
    "kind",
    [torch.optim.AdamW, pytest.param(dpl.Lamb, marks=pytest.mark.slow)],
)
def test_it_goes_to_and_from_plain_and_shard(kind, tmp_path):
    for done, mode in enumerate(["fsdp", "fsdp", "shard", "fsdp", "plain", "fsdp"]):
        resume(tmp_path / "run.pt", done, mode, kind)


@pytest.mark.slow
@pytest.mark.uses_jobs("3-shm", "2-shm", "4-shm")
def test_it_loads_on_other_numbers_of_ranks(jobs, tmp_path):
    turns = ("3-shm", "fsdp"), ("2-shm", "fsdp"), ("4-shm", "hybrid"), ("3-shm", "fsdp")
    for done, (setup, mode) in enumerate(turns):
        jobs.run(setup, __file__, "resume", {"path": tmp_path / "c.pt", "done": done, "mode": mode})


def assert_round_trip(shard, path, make=lambda: mlp(6, 12, 6)):
    torch.manual_seed(0)
    expected = make().state_dict()
    torch.manual_seed(0)
    dpl.save(path, model=shard(make()))
    assert_close(torch.load(path, weights_only=True)["model"], expected, rtol=0, atol=0)
    dpl.load(path, model=(model := shard(make())))
    assert_close(whole(model), list(expected.values()), rtol=0, atol=0)


@on_ranks("3-shm")
def test_columns_ties_wrappers_and_hooks(tmp_path):
    def tied():
        model = mlp(6, 6, 6)
        model[2].weight = model[0].weight
        return model

    def wrapped(model):
        model[0] = checkpoint_wrapper(model[0])
        return shard_layers(model)

    def hooked(model):
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return shard_layers(model)

    path = tmp_path / "run.pt"
    with process_group():
        by_columns = partial(shard_layers, shard_placement_fn=lambda p: Shard(p.dim() - 1))
        for shard in by_columns, wrapped, hooked:
            assert_round_trip(shard, path)
        assert_round_trip(partial(fully_shard, mesh=mesh_of(3)), path, tied)
    saved = torch.load(path)["model"]
    assert saved["0.weight"].data_ptr() == saved["2.weight"].data_ptr()


@pytest.mark.slow
@on_ranks("4-shm")
def test_tensor_parallelism_with_and_without_fsdp(tmp_path):
    def split(model):
        return parallelize_module(
            model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )

    def both(model):
        return fully_shard(split(model), mesh=mesh["dp"])

    with process_group():
        mesh = mesh_of(2, 2, names=("dp", "tp"))
        assert_round_trip(split, tmp_path / "run.pt")
        assert_round_trip(both, tmp_path / "run.pt", partial(mlp, 6, 10, 5))


@on_ranks("3-shm")
def test_a_local_head_beside_shards(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        trunk = shard_layers(mlp(6, 5))
        model = nn.Sequential(trunk, dpl.local(mlp(*[5] * (dpl.rank() + 1), 1)))
        optimizer = torch.optim.Adam([*model[1].parameters(), *trunk.parameters()])
        return {"model": model, "optimizer": dpl.DistributedOptimizer(optimizer, model)}

    with process_group():
        first, second = build(0), build(1)
        train(Together({}), *first.values(), 1)
        dpl.save(tmp_path / "run.pt", **first)
        dpl.load(tmp_path / "run.pt", **second)
        results = [whole(train(Together({}), *parts.values(), 1)) for parts in (first, second)]
    assert_close(*results, rtol=0, atol=0)


@on_ranks("3-shm")
def test_optimizer_state_of_another_shape_is_replicated(tmp_path):
    plain = torch.optim.SGD((layer := nn.Linear(4, 5)).parameters())
    plain.state[layer.weight]["columns"] = torch.arange(4.0)
    dpl.save(tmp_path / "run.pt", optimizer=plain)
    with process_group():
        optimizer = torch.optim.SGD(fully_shard(layer, mesh=mesh_of(3)).parameters())
        dpl.load(tmp_path / "run.pt", optimizer=optimizer)
        columns = optimizer.state[layer.weight]["columns"]
        assert (columns.placements, columns.to_local().tolist()) == ((Replicate(),), [0, 1, 2, 3])


@on_ranks("3-shm")
def test_values_and_other_objects(tmp_path):
    values = {"a": torch.arange(10.0), "b": -torch.arange(10.0)}
    with process_group():
        mesh, later = mesh_of(3), DeviceMesh("cpu", [1, 2])
        shards = {key: distribute_tensor(values[key], mesh, [Shard(0)]) for key in values}
        shards = dict(reversed(shards.items())) if dpl.rank() == 1 else shards
        others = [distribute_tensor(values["a"], m, [Replicate()]) for m in (mesh, later)]
        dpl.save(tmp_path / "run.pt", average=Keeper(shards), others=others)
        average = Keeper({key: torch.zeros_like(each) for key, each in shards.items()})
        assert_close(dpl.load(tmp_path / "run.pt", average=average), {"others": [values["a"]] * 2})
        assert_close({key: average.state[key].full_tensor() for key in values}, values)


@on_ranks("3-shm")
def test_what_cannot_be_gathered_is_refused_by_name(tmp_path):
    with process_group():
        mesh, own = mesh_of(3), torch.ones(2)
        shard = DTensor.from_local(own, mesh, [Shard(0)])
        uneven = torch.ones(dpl.rank() + 1)
        for thing, text in (
            ({"sum": DTensor.from_local(own, mesh, [Partial()])}, r"'it'\['sum'\].*not reduced"),
            (
                DTensor.from_local(uneven, mesh, [Shard(0)], shape=(6,), stride=(1,)),
                "'it'.*belongs",
            ),
            (
                [shard] * (1 + dpl.rank() // 2),
                "the ranks hold different tensors in 'it'|'it': what is dpl.local, or differs",
            ),
            ({shard}, "'it': it holds a DTensor where dpl cannot gather it"),
            (dpl.local(shard_layers(mlp())), "'it': what is dpl.local, .* must not hold DTensors"),
        ):
            with pytest.raises((ValueError, dpl.DplError), match=text):
                dpl.save(tmp_path / "run.pt", it=thing)
        assert not any(tmp_path.iterdir())
        dpl.barrier()
        if dpl.rank() == 0:  # as the first release wrote it
            own_entry = {"version": 1, "objects": [], "random": [{}]}
            torch.save({"dpl": own_entry, "it": {"weight": shard}}, tmp_path / "old.pt")
        with pytest.raises(dpl.DplError, match=r"only rank 0's shard of 'it'\['weight'\]"):
            dpl.load(tmp_path / "old.pt")
