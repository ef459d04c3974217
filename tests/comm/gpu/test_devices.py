"""Tensors that come from another rank or from a file land on this rank's GPU."""

from unittest import mock

import pytest
import torch
from torch import nn

import dpl
from dpl.train.checkpoint.on_failure import ending
from support.ranks import on_ranks


def other_contexts():
    others = set(range(torch.cuda.device_count())) - {dpl.device().index}
    return [number for number in others if torch._C._cuda_hasPrimaryContext(number)]


@on_ranks("2-gpu")
def test_objects_of_other_ranks():
    device, before = dpl.device(), other_contexts()
    own = torch.full((2,), float(dpl.rank()), device=device)
    sent = {"plain": own, "parameter": nn.Parameter(own), "sparse": own.to_sparse()}
    for rank, got in enumerate(dpl.allgather_object(sent | {"host": own.cpu()})):
        assert got.pop("host").is_cpu and type(got["parameter"]) is nn.Parameter
        for each in got.values():
            assert each.device == device and each.to_dense().tolist() == [rank, rank]
    assert dpl.broadcast_object(own, 1).device == device
    loader = dpl.DataLoader(range(1, 5), batch_size=4)
    for lengths in loader:
        gathered = loader.gather([torch.full((n,), n, device=device) for n in lengths.tolist()])
    assert torch.cat(gathered).tolist() == [1, 2, 2, 3, 3, 3, 4, 4, 4, 4]
    assert other_contexts() == before


class Keeper:
    """Keeps the tensors that it is given, as a moving average of the weights often does."""

    def __init__(self, state=None):
        self.state = state or {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def mixed_state(value, gpu):
    on_gpu = torch.full((3,), value, device=gpu)
    return {
        "list": [on_gpu],
        "number": on_gpu.sum(),
        "tuple": (on_gpu + 1, 5),
        "host": torch.full((3,), value),
    }


def resume(store, folder, saved, loaded):
    values = {"value": torch.ones(2, device=dpl.device())}
    if store == "file":
        dpl.save(folder / "run.pt", **saved, **values)
        return dpl.load(folder / "run.pt", **loaded)
    with mock.patch.object(ending, "of_process"):
        run = dpl.Checkpointer(folder, **saved)
        run.save(**values)
        run.wait()
        return dpl.Checkpointer(folder, **loaded).load()


@on_ranks("2-gpu")
@pytest.mark.parametrize("store", ["file", "folder"])
@pytest.mark.parametrize("shard", [False, True])
def test_loaded_state(store, shard, tmp_path):
    def parts(value, has_state):
        model = WithExtraState(2, 2).to(device)
        model.extra = torch.full((2,), value, device=device)
        adam = torch.optim.Adam(model.parameters(), torch.tensor(value, device=device), fused=True)
        return {
            "model": model,
            "optimizer": dpl.DistributedOptimizer(adam, model, shard=shard),
            "kept": Keeper(mixed_state(value, device)),
            "empty_at_first": Keeper(has_state and mixed_state(value, device)),
            "own": dpl.local(Keeper(mixed_state(value + dpl.rank(), device))),
            "own_later": dpl.local(Keeper(has_state and mixed_state(value + dpl.rank(), device))),
        }

    device = dpl.device()
    saved, loaded = parts(0.5, has_state=True), parts(2.0, has_state=False)
    assert resume(store, tmp_path, saved, loaded)["value"].is_cpu
    for name in "kept", "empty_at_first", "own", "own_later":
        torch.testing.assert_close(loaded[name].state, saved[name].state)  # the devices too
    torch.testing.assert_close(loaded["model"].extra, saved["model"].extra)
    rate = loaded["optimizer"].param_groups[0]["lr"]
    assert (rate.device, rate.item()) == (device, 0.5)


@on_ranks("2-gpu")
def test_nccl_gets_the_memory_that_torch_has_cached():
    group = dpl.new_group([0, 1])
    torch.empty(256 << 20, dtype=torch.uint8, device=dpl.device())
    before = torch.cuda.memory_reserved()
    assert dpl.allreduce(torch.ones(1, device=dpl.device()), group=group).item() == 2
    assert torch.cuda.memory_reserved() < before - (128 << 20)
