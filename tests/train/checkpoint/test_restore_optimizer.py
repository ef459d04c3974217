"""dpl.load leaves an optimizer as its own load_state_dict would, sharded or not."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, Adamax, AdamW
from torch.testing import assert_close

import dpl
from dpl.train.transfer import buffers
from support.oracle import small_thresholds
from support.ranks import on_ranks
from support.resumable import STORES, save_and_load
from support.sharded import process_group, shard_layers


class Doubling(Adam):
    def __setstate__(self, state):
        super().__setstate__(state)
        for each in self.state.values():
            each["exp_avg"] = each["exp_avg"] * 2


class Negating(Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        for each in self.state.values():
            each["exp_avg"].neg_()


def hooked(parameters):
    def add_one(optimizer, state):
        for each in state["state"].values():
            each["exp_avg"] += 1

    optimizer = Adam(parameters)
    optimizer.register_load_state_dict_pre_hook(add_one)
    return optimizer


def network():
    model = nn.Sequential(nn.Conv2d(3, 7, 3), nn.Conv2d(7, 1, 2))
    model.scale = nn.Parameter(torch.ones(()))
    return model


def stepped(kind, model):
    optimizer = kind(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def channels_last(model):
    return model.to(memory_format=torch.channels_last)


# The saved optimizer and the change to its model, and the same for the one that loads.
CASES = {
    "to channels last": (Adam, copy.copy, Adam, channels_last),
    "from channels last": (Adam, channels_last, Adam, copy.copy),
    "cast": (Adam, copy.copy, Adam, nn.Module.double),
    "own __setstate__": (Adam, copy.copy, Doubling, copy.copy),
    "own load_state_dict": (Adam, copy.copy, Negating, copy.copy),
    "hook": (Adam, copy.copy, hooked, copy.copy),
    "wide moments": (dpl.Lamb, nn.Module.bfloat16, dpl.Lamb, nn.Module.bfloat16),
}


@on_ranks("3-shm")
@pytest.mark.parametrize("shard", [False, True])
def test_it_equals_load_state_dict(shard, tmp_path):
    for case, (saved_kind, saved_as, kind, change) in CASES.items():
        dpl.save(path := tmp_path / "run.pt", optimizer=stepped(saved_kind, saved_as(network())))
        expected = kind(change(network()).parameters())
        expected.load_state_dict(torch.load(path)["optimizer"])
        with small_thresholds(), mock.patch.object(buffers, "BUFFER_BYTES", 100):
            optimizer = stepped(kind, model := change(network()))
            how = shard and ("tensors" if kind in (Doubling, Negating) else True)
            dpl.load(path, optimizer=dpl.DistributedOptimizer(optimizer, model, shard=how))
            loaded = dpl.state_dict(optimizer)
        if dpl.rank() == 0:
            assert_close(loaded["state"], expected.state_dict()["state"], rtol=0, atol=0, msg=case)


@on_ranks("3-shm")
def test_a_state_that_does_not_fit(tmp_path):
    dpl.save(path := tmp_path / "run.pt", optimizer=stepped(Adam, nn.Linear(4, 6)))
    optimizer = stepped(Adam, network())
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(
        dpl.DplError, match=r"groups hold \[5\] parameters, and the saved ones \[2\]"
    ):
        dpl.load(path, optimizer=optimizer)
    assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    model = nn.Linear(6, 4)
    optimizer = dpl.DistributedOptimizer(stepped(Adam, model), model, shard=True)
    before = dpl.state_dict(optimizer)
    with pytest.raises(dpl.DplError, match=r"'exp_avg' in shape \(6, 4\) for .* \(4, 6\)"):
        dpl.load(path, optimizer=optimizer)
    if after := dpl.state_dict(optimizer):
        assert_close(after["state"], before["state"], rtol=0, atol=0)


@on_ranks("3-shm")
@pytest.mark.parametrize("store", STORES)
def test_another_optimizers_state_does_not_fit(store, tmp_path):
    saved = {"optimizer": stepped(Adam, model := network())}
    for other in SGD, Adamax:  # whose options are all among Adam's
        with pytest.raises(dpl.DplError, match=f"it is a {other.__name__}, and .* that of a Adam"):
            save_and_load(store, tmp_path, saved, {"optimizer": other(model.parameters())})
    save_and_load(store, tmp_path, saved, {"optimizer": (related := AdamW(model.parameters()))})
    assert len(related.state) == 5


@on_ranks("3-shm")
def test_it_does_not_fit_from_a_file_that_names_no_class_either(tmp_path):
    model, path = network(), tmp_path / "run.pt"
    if dpl.rank() == 0:
        state = stepped(Adam, model).state_dict()
        record = {"version": 3, "objects": ["optimizer"], "random": [{}]}
        torch.save({"dpl": record, "optimizer": state}, path)
    with pytest.raises(dpl.DplError, match="another optimizer's, with the option amsgrad"):
        dpl.load(path, optimizer=SGD(model.parameters()))


@on_ranks("3-shm")
@pytest.mark.parametrize("store", STORES)
def test_plain_state_beside_a_sharded_parameter_stays_plain(store, tmp_path):
    with process_group():
        weight = shard_layers(nn.Sequential(nn.Linear(4, 5)))[0].weight
        saved, loaded = SGD([weight]), SGD([weight])
        plain = {"left": torch.eye(5), "whole": torch.ones(5, 4)}
        saved.state[weight] = plain | {"momentum_buffer": weight.detach() * 2}
        save_and_load(store, tmp_path, {"optimizer": saved}, {"optimizer": loaded})
        state = loaded.state[weight]
        assert_close(state.pop("momentum_buffer").to_local(), weight.detach().to_local() * 2)
    assert repr(state) == repr(plain)
