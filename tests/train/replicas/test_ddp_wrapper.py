"""A DDP wrapper that is left around the model changes nothing, or is refused by name."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dpl
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.process_groups import on_dpl_backend


@on_dpl_backend("3-shm")
@pytest.mark.parametrize("when", ["before", "after", "as the model"])
def test_uneven_shares_match(when):
    def script(run):
        model = forward = run.build(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3).double()))
        if when != "after" and not run.alone:
            forward = DistributedDataParallel(model, find_unused_parameters=when == "before")
        given = forward if when == "as the model" else model
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), given)
        if when == "after" and not run.alone:
            forward = DistributedDataParallel(model, gradient_as_bucket_view=True)
        train(run, forward, optimizer, rows=[5, 1, 2])
        return model

    assert_trains_as_one(script)


@on_dpl_backend("3-shm")
def test_what_cannot_be_passive_is_refused_and_another_model_is_left_to_ddp():
    model, _optimizer = prepared(Together({}))
    x = torch.full((2, 6), dpl.rank()).double()
    with pytest.raises(dpl.DplError, match="DistributedDataParallel around it has static_graph"):
        DistributedDataParallel(model, static_graph=True)(x)
    with pytest.raises(dpl.DplError, match="DistributedDataParallel around it also holds"):
        DistributedDataParallel(nn.Sequential(model, mlp(3, 3)))(x)
    other = DistributedDataParallel(mlp())
    mean_loss(other, x).backward()
    gradient = other.module[0].weight.grad
    assert torch.equal(gradient, dpl.broadcast(gradient.clone(), 0))
