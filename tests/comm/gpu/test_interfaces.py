"""Horovod's optimizer and DDP, on a GPU."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dpl
import dpl.compat.horovod.torch as hvd
from dpl.comm import builders
from dpl.comm.world import scheduler_of
from support.oracle import assert_trains_as_one, mlp, train
from support.process_groups import on_dpl_backend
from support.ranks import ON_GPUS, on_ranks


@on_ranks(*ON_GPUS)
@pytest.mark.parametrize("edits", [False, True])
def test_horovods_optimizer_sends_each_gradient_once(edits):
    def edit_then_step(step):
        for parameter in model.parameters():
            torch._foreach_mul_([parameter.grad.data], 0.5)
        step()

    def script(run):
        nonlocal model
        model = run.build(mlp)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if not run.alone:
            hvd.broadcast_parameters(model.state_dict(), 0)
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        if edits:
            optimizer.step = lambda step=optimizer.step: edit_then_step(step)
        train(run, model, optimizer, 3, rows=6)
        batch = run.batch(6)
        before = dpl.stats()["bytes_sent"]
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        sent.append(dpl.stats()["bytes_sent"] - before)
        return model

    model, sent = None, []
    hvd.init()
    try:
        assert_trains_as_one(script)
    finally:
        hvd.shutdown()
    sizes = [parameter.nbytes for parameter in model.parameters()]
    in_a_bucket = sum(size + -size % 256 for size in sizes)  # where each starts on such a border
    assert sent[0] == 0 and sum(sizes) <= sent[1] <= in_a_bucket < 2 * sum(sizes)


@on_dpl_backend(*ON_GPUS)
@pytest.mark.parametrize("as_view", [False, True])
def test_ddp_trains_as_one(as_view):
    def script(run):
        model = wrapped = run.build(mlp)
        if not run.alone:
            options = {"bucket_cap_mb": 0.0002, "gradient_as_bucket_view": as_view}
            wrapped = DistributedDataParallel(model, **options)
        train(run, wrapped, torch.optim.SGD(model.parameters(), 0.1), rows=6)
        return model

    assert_trains_as_one(script)


@on_dpl_backend(*ON_GPUS)
def test_under_ddp_a_skipped_pass_raises_in_backward():
    model = DistributedDataParallel(mlp().to(dpl.device()))
    batch = torch.ones(2, 6, dtype=torch.float64, device=dpl.device())
    for _ in range(3):
        model(batch).sum().backward()
    loss = model(batch).sum()
    with pytest.raises(dpl.MismatchError, match=r"all_reduce.* at .*test_interfaces.py:\d"):
        loss.backward() if dpl.rank() == 0 else dist.barrier()


@on_dpl_backend("2-sim", "2-gpu")
def test_no_thread_gets_a_context_on_another_ranks_gpu():
    def run_for_the_main_thread():
        scheduler.wait(operation)

    scheduler, total = scheduler_of(None), torch.ones(1, device=dpl.device())
    assert dist.all_reduce(total, async_op=True).get_future().wait()[0].item() == 2
    operation = builders.Allreduce(scheduler, "test", total, "sum")
    scheduler.rounds.enqueue(operation, background=True)
    (thread := threading.Thread(target=run_for_the_main_thread)).start()
    thread.join()
    assert scheduler.wait(operation).item() == 4
    if dpl.device().type == "cuda" and dpl.device().index:
        assert not torch._C._cuda_hasPrimaryContext(0)
