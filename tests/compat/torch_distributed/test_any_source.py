import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dpl
from support.process_groups import on_dpl_backend
from support.ranks import on_ranks, wait_for

SETUPS = ("3-shm", "3-mpi", "2+1", "3-gloo", "3-sim")


@on_dpl_backend(*SETUPS)
def test_a_server_gets_each_message_once_and_each_senders_in_order():
    rank, count = dpl.rank(), 40
    if rank:
        for number in range(count):
            dist.send(torch.tensor([rank, number]), 0)
        return
    seen = {1: [], 2: []}
    for _ in range(count // 2):  # several are posted at once
        posted = [(each, dist.irecv(each)) for each in torch.zeros(3, 2, dtype=torch.int64)]
        source = dist.recv(last := torch.zeros(2, dtype=torch.int64))
        for got, sender in [
            *((each, work._source_rank()) for each, work in posted),
            (last, source),
        ]:
            assert got[0] == sender
            seen[sender].append(got[1].item())
    assert seen == {1: [*range(count)], 2: [*range(count)]}


@on_dpl_backend(*SETUPS)
def test_other_messages_are_left_to_their_own_receives():
    rank, got = dpl.rank(), torch.zeros(())
    if rank == 0:
        work = dist.irecv(got, tag=1)
        assert not work.is_completed()
    elif rank == 1:
        other_tag = dist.isend(torch.tensor(10.0), 0, tag=2)
    dist.barrier()
    if rank == 2:
        dist.send(torch.tensor(20.0), 0, tag=1)
    elif rank == 0:
        assert work.get_future().wait() == [20] and work._source_rank() == 2
    dist.barrier()
    if rank == 1:
        dist.send(torch.tensor(11.0), 0, tag=1)
        other_tag.wait()
    elif rank == 0:
        assert (dist.recv(got, 1, tag=1), got.item()) == (1, 11)
        assert (dist.recv(got, tag=2), got.item()) == (1, 10)


@on_dpl_backend("3-shm", "3-mpi", "3-gloo")
def test_it_outlasts_a_peer_that_ends_and_raises_once_all_have(tmp_path):
    rank, got = dpl.rank(), torch.zeros(1)
    if rank == 0:
        assert dist.recv(got) == 2
        with pytest.raises(dpl.PeerError, match=r"ended .* recv from any source"):
            dist.recv(got)
        return
    if rank == 2:
        wait_for(tmp_path / "ended")
        time.sleep(0.3)  # for rank 0 to notice
        dist.send(got, 0)
    dpl.shutdown()
    (tmp_path / "ended").touch()


@pytest.mark.slow
@pytest.mark.parametrize("by_future", [False, True])
@on_ranks("3-shm")
def test_the_stall_timeout_counts_only_while_the_script_waits(tmp_path, by_future):
    rank, got = dpl.rank(), torch.zeros(1)
    dpl.shutdown()
    os.environ["DPL_STALL_TIMEOUT"] = "1"
    dpl.init()
    dist.init_process_group("dpl", store=dist.HashStore(), rank=rank, world_size=3)
    try:
        if rank == 0:
            work = dist.irecv(got)
            time.sleep(1.3)
            assert work.exception() is None
            with pytest.raises(dpl.StallError, match=r"recv from any source.*test_any_source\.py"):
                (work.get_future() if by_future else work).wait()
    finally:
        (tmp_path / "raised").touch() if rank == 0 else wait_for(tmp_path / "raised")
        dist.destroy_process_group()


@on_dpl_backend("2-shm")
def test_a_wait_may_time_out_and_a_message_of_another_size_is_an_error():
    if dpl.rank() == 0:
        work = dist.irecv(torch.zeros(2))
        with pytest.raises(RuntimeError, match=r"any source did not end within 0\.01 s"):
            work.wait(timedelta(seconds=0.01))
    dist.barrier()
    with pytest.raises(dpl.MismatchError, match=r"(?s)elements=2.*any_source\.py.*elements=3"):
        dist.send(torch.zeros(3), 0) if dpl.rank() else work.wait()
