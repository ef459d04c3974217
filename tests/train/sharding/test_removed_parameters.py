"""A parameter that leaves a sharded optimizer, or loses its state, is left alone from then on."""

import gc
import weakref

import pytest
import torch
from torch import nn

from support.oracle import Together, assert_trains_as_one, mlp, small_thresholds, train
from support.ranks import on_ranks

everywhere = on_ranks("3-shm", "2-mpi", slow=["3-sim", "2-gpu"])


def trained(run):
    model = run.build(lambda: mlp(6, 25, 30, 3))
    optimizer = run.wrap(torch.optim.Adam(model.parameters(), lr=0.01), model)
    train(run, model, optimizer, 2)
    return model, optimizer


@everywhere
@small_thresholds()
def test_a_new_parameter_in_the_memory_of_a_removed_one():
    def script(run):
        model, optimizer = trained(run)
        nn.utils.parametrizations.weight_norm(model[0])
        model[2].weight = nn.Parameter(model[2].weight.data)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        train(run, model, optimizer, 3)
        return model

    assert_trains_as_one(script, shard=True)


@everywhere
@small_thresholds()
@pytest.mark.parametrize("everything", [False, True])
def test_a_parameter_may_change_its_shape_once_its_state_is_gone(everything):
    def script(run):
        model, optimizer = trained(run)
        optimizer.zero_grad()
        for parameter in model[-1].parameters():
            parameter.data = parameter.data[:2].clone()
            optimizer.state.clear() if everything else optimizer.state.pop(parameter)
        train(run, model, optimizer, 3)
        return model

    assert_trains_as_one(script, shard=True)


@everywhere
@small_thresholds()
def test_a_removed_parameter_is_freed_with_its_state():
    run = Together({"shard": True})
    model, optimizer = trained(run)
    removed = weakref.ref(model[2].weight)
    del optimizer.state[model[2].weight]
    model[2].weight = nn.Parameter(model[2].weight.detach().clone())
    optimizer.param_groups[0]["params"] = list(model.parameters())
    train(run, model, optimizer, 3)
    gc.collect()
    assert removed() is None
