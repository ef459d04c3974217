"""Loops of different lengths. habits.py has one more, with accumulation and a scheduler."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

import dpl
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared
from support.ranks import on_ranks


@on_ranks()
@pytest.mark.parametrize("steps", [(1, 4, 2), (3, 0, 3), (2, 2, 2)])
def test_default_weights_batch_norm_and_a_scaler(steps):
    def script(run):
        norm = nn.BatchNorm1d if run.alone else dpl.SyncBatchNorm
        model = run.build(lambda: nn.Sequential(mlp(6, 5), norm(5).double(), mlp(5, 3)))
        optimizer = run.wrap(SGD(model.parameters(), lr=0.1, momentum=0.9), model)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        batches = run.whole(4, run.ranks, 3, 6)
        with run.join(scaler):
            for step, batch in enumerate(batches):
                active = [r for r in range(run.ranks) if step < steps[r]]
                mine = active if run.alone else [r for r in active if r == dpl.rank()]
                if mine:
                    optimizer.zero_grad()
                    scaler.scale(mean_loss(model, batch[mine].flatten(0, 1))).backward()
                    scaler.step(optimizer)
                    scaler.update()
        momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
        return model, scaler.get_scale(), *momenta

    assert_trains_as_one(script)


@on_ranks("2-shm", "3-mpi")
def test_a_collective_that_a_finished_rank_cannot_serve_is_a_mismatch():
    with pytest.raises(dpl.MismatchError, match="Move other collectives out"), dpl.join():
        if dpl.rank() == 0:
            dpl.barrier()


@on_ranks("2-shm")
def test_what_join_refuses():
    with pytest.raises(TypeError, match="of a list"), dpl.join([]):
        pass
    with pytest.raises(dpl.DplError, match="nested"), dpl.join(), dpl.join():
        pass
    run = Together({})
    model, optimizer = prepared(run)
    with optimizer.no_sync():
        mean_loss(model, run.batch()).backward()
    with pytest.raises(dpl.DplError, match="no_sync"), dpl.join():
        pass
    del optimizer
    _, _sharded = prepared(run, shard=True)
    with pytest.raises(dpl.DplError, match="shard=True"), dpl.join():
        pass
