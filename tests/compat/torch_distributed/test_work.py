import copy
import os
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dpl
from dpl.comm.world import scheduler_of
from support.process_groups import on_dpl_backend, reduce_scatter_single
from support.ranks import on_ranks, wait_for


@on_dpl_backend("2-shm", "2-mpi")
def test_an_asynchronous_call_returns_before_its_peer_comes_and_ends_by_itself():
    total = torch.ones(3)
    if dpl.rank() == 0:
        work = dist.all_reduce(total, async_op=True)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match=r"all_reduce.* did not end within 0\.01 s"):
            work.wait(timedelta(seconds=0.01))
    dpl.barrier()
    if dpl.rank() == 1:
        work = dist.all_reduce(total, async_op=True)
    while not work.is_completed():
        threading.Event().wait(0.001)
    assert work.is_success() and work.result()[0] is total
    assert total.tolist() == [2, 2, 2]


@on_dpl_backend("2-shm", "2-mpi")
def test_a_callback_may_communicate_and_wait():
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    assert dist.all_reduce(torch.ones(()), async_op=True).get_future().then(again).wait() == 4


@on_dpl_backend("2-shm")
def test_an_error_reaches_the_future_and_the_handle():
    work = dist.all_reduce(torch.ones(1 + dpl.rank()), async_op=True)
    with pytest.raises(dpl.MismatchError):
        work.get_future().wait()
    assert isinstance(work.exception(), dpl.MismatchError) and not work.is_success()


@on_dpl_backend("2-shm")
def test_an_error_in_an_early_part_of_a_call_is_raised():
    inputs = [torch.ones(1 + dpl.rank()), torch.ones(1)]
    outputs = [each.repeat(2) for each in inputs]
    with pytest.raises(dpl.MismatchError):
        dist.group.WORLD.all_gather_single_coalesced(outputs, inputs).wait()


@on_dpl_backend("2-shm")
def test_a_finished_operation_keeps_no_tensor():
    tensor = torch.ones(3)
    reference = weakref.ref(tensor)
    dist.all_reduce(tensor, async_op=True).wait()
    dist.barrier()
    del tensor
    assert reference() is None


@pytest.mark.slow
@on_dpl_backend("2-shm")
def test_a_call_that_outlasts_the_profiler_leaves_no_record_open():
    if dpl.rank() == 0:
        with torch.profiler.profile() as profile:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            torch.zeros(1)
        spans = {event.name: event.time_range for event in profile.events()}
    dpl.barrier()
    if dpl.rank() == 1:
        work = dist.all_reduce(torch.ones(1), async_op=True)
    assert work.result() == [2]
    assert dpl.rank() or spans["dpl:all_reduce"].end <= spans["aten::zeros"].start


@on_dpl_backend("3-sim", "2-gpu")
def test_on_a_gpu_the_caller_sees_the_results_after_waiting():
    rank, size, device = dpl.rank(), dpl.size(), dpl.device()
    total = torch.full([2, 3], rank + 1.0, device=device).t()
    parts = [torch.zeros(2, device=device) for _ in range(size)]
    own = torch.zeros(2, device=device)
    works = [
        dist.all_reduce(total, async_op=True),
        dist.all_gather(parts, torch.full([2], float(rank), device=device), async_op=True),
        reduce_scatter_single(own, torch.ones(2 * size, device=device), async_op=True),
    ]
    for work in works:
        work.wait()
    dist.scatter(own_part := torch.zeros_like(own), None if rank else parts)
    assert total.cpu().unique().tolist() == [size * (size + 1) / 2]
    assert torch.stack(parts).cpu()[:, 0].tolist() == list(range(size))
    assert (own.cpu().tolist(), own_part.cpu().tolist()) == ([size, size], [rank, rank])


@on_ranks("2-shm")
def test_a_future_whose_peer_never_comes_meets_the_stall_deadline(tmp_path):
    rank = dpl.rank()
    dpl.shutdown()
    os.environ["DPL_STALL_TIMEOUT"] = "1"
    dpl.init()
    dist.init_process_group("dpl", store=dist.HashStore(), rank=rank, world_size=2)
    try:
        if rank == 0:
            with pytest.raises(dpl.StallError, match="rank 1 "):
                dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    finally:
        (tmp_path / "raised").touch() if rank == 0 else wait_for(tmp_path / "raised")
        dist.destroy_process_group()


@on_dpl_backend("3-shm", "2-gpu")
def test_a_hook_whose_callbacks_communicate_trains_with_several_buckets():
    """The gradients of one sample have rank 1, so PowerSGD loses nothing of them."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    def train(model, device, factor):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for sample in samples:
            optimizer.zero_grad()
            (factor * model(sample.to(device)).square().mean()).backward()
            optimizer.step()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    plain = torch.nn.Sequential(*map(torch.nn.Linear, range(3, 9), range(4, 10))).double()
    samples = torch.randn(8, 1, 3, dtype=torch.float64)
    model = DistributedDataParallel(copy.deepcopy(plain).to(dpl.device()), bucket_cap_mb=1e-4)
    state = power.PowerSGDState(None, 1, 2, min_compression_rate=0, use_error_feedback=False)
    model.register_comm_hook(state, power.powerSGD_hook)
    actual = train(model, dpl.device(), dpl.rank() + 1)
    assert len(state.q_memory_dict) > 2
    torch.testing.assert_close(actual, train(plain, "cpu", (dpl.size() + 1) / 2))


@on_dpl_backend("2-gpu")
def test_the_memory_of_an_asynchronous_sparse_sum_is_not_reused_while_the_caller_reads_it():
    sparse = torch.ones(1 << 12, device=dpl.device()).to_sparse()
    dist.all_reduce(sparse, async_op=True).wait()
    torch.cuda._sleep(1_000_000_000)
    total = sparse._values().sum()
    del sparse
    with torch.cuda.stream(scheduler_of(None).rounds.streams.side):  # as the next operation would
        later = [torch.zeros(1 << 12, device=dpl.device()) for _ in range(64)]
    assert total.item() == 2 << 12 and not torch.stack(later).any()
