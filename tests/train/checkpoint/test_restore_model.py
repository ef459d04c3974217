"""dpl.load leaves a module as its own load_state_dict would, whatever that does."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import dpl
from dpl.train.transfer import buffers
from support.ranks import on_ranks


def pair():
    return nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))


def swapping():
    def swap(module, state, *_):
        state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]

    model = pair()
    model.register_load_state_dict_pre_hook(swap)
    return model


class KeepsItsFirst(nn.Sequential):
    def load_state_dict(self, state):
        return super().load_state_dict({k: state[k] for k in state if k[0] != "0"}, strict=False)


class Transposing(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        super()._load_from_state_dict(
            state | {f"{prefix}weight": state[f"{prefix}weight"].T}, prefix, *rest
        )


class Extra(nn.Module):
    def get_extra_state(self):
        return {"table": self.table}  # which a new one lacks

    def set_extra_state(self, state):
        self.table = state["table"]


def extra():
    model = Extra()
    model.table = torch.randn(30)
    return model


def tied():
    model = pair()
    model[1].weight = model[0].weight
    return model


def normed():
    return parametrizations.weight_norm(nn.Conv2d(3, 4, 2))


# What is saved, and what loads it.
CASES = {
    "hook": (pair, swapping),
    "own load_state_dict": (pair, lambda: KeepsItsFirst(*pair())),
    "own step": (pair, lambda: nn.Sequential(nn.Linear(9, 9), Transposing(9, 9))),
    "extra state": (extra, Extra),
    "lazy": (pair, lambda: nn.Sequential(nn.LazyLinear(9), nn.Linear(9, 9))),
    "newly tied": (pair, tied),
    "other dtype": (pair, lambda: pair().bfloat16()),
    "other layout": (normed, lambda: normed().to(memory_format=torch.channels_last)),
}


@on_ranks("3-shm")
def test_it_equals_load_state_dict(tmp_path):
    for case, (source, target) in CASES.items():
        dpl.save(path := tmp_path / "run.pt", model=source())
        expected, model = (torch.manual_seed(1) and target() for _ in range(2))
        expected.load_state_dict(torch.load(path)["model"])
        with mock.patch.object(buffers, "BUFFER_BYTES", 100):
            dpl.load(path, model=model)
        assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0, msg=case)


@on_ranks("3-shm")
def test_a_graph_from_before_the_load_is_not_used_silently(tmp_path):
    model = pair()
    dpl.save(tmp_path / "run.pt", model=model)
    loss = model(torch.ones(9)).sum()
    dpl.load(tmp_path / "run.pt", model=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
