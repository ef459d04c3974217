import os

import pytest
import torch

import dpl
import dpl.compat.horovod.torch as hvd
from support.ranks import on_ranks


def test_an_unregistered_set():
    unregistered = hvd.ProcessSet(range(2, -1, -2))
    assert unregistered.ranks == [0, 2]
    assert unregistered.process_set_id is unregistered.size() is unregistered.rank() is None
    with pytest.raises(ValueError, match="list of ranks"):
        hvd.ProcessSet([0.5])


@on_ranks("2+2")
def test_static_sets_work_apart():
    from mpi4py import MPI

    me = dpl.rank()
    even, odd = hvd.ProcessSet([0, 2]), hvd.ProcessSet([3, 1])
    host = hvd.ProcessSet(MPI.COMM_WORLD.Split(me // 2))
    hvd.init(process_sets=[even, odd, host])
    own, other = (odd, even) if me % 2 else (even, odd)
    assert hvd.global_process_set.ranks == [0, 1, 2, 3]
    assert (own.size(), own.rank(), own.process_set_id) == (2, me // 2, 1 + me % 2)
    for _ in range(1 + 3 * (me % 2)):
        assert hvd.allreduce(torch.tensor(me), process_set=own) == 1 + me % 2
    assert hvd.broadcast(torch.tensor(me), own.ranks[1], process_set=own) == own.ranks[1]
    assert hvd.broadcast_object(me, own.ranks[1], process_set=own) == own.ranks[1]
    assert hvd.allgather(torch.tensor([me]), process_set=host).tolist() == host.ranks
    assert host.ranks == [me // 2 * 2, me // 2 * 2 + 1]
    hvd.barrier(own)
    for text, mistake in [
        ("is not in", other.rank),
        ("is not in", lambda: hvd.allreduce(torch.ones(1), process_set=other)),
        ("root_rank", lambda: hvd.broadcast(torch.ones(1), other.ranks[0], process_set=own)),
        ("not registered", lambda: hvd.barrier(hvd.ProcessSet([me]))),
        ("dynamic", lambda: hvd.add_process_set([0])),
        ("dynamic", lambda: hvd.remove_process_set(own)),
    ]:
        with pytest.raises(ValueError, match=text):
            mistake()
    assert hvd.allreduce(torch.tensor(me), op=hvd.Sum) == 6
    host.mpi_comm.Free()


@on_ranks("3-shm")
def test_dynamic_sets():
    os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
    hvd.init()
    for ranks in [0, 1], [1, 2], [0, 1]:
        added = hvd.add_process_set(ranks)
        if added.included():
            assert hvd.allreduce(torch.tensor(hvd.rank()), op=hvd.Sum, process_set=added) == sum(
                ranks
            )
        for wrong, text in (ranks, "exists"), ([0, 1, 2], "exists"), ([3], "from 0 to 2"):
            with pytest.raises(ValueError, match=text):
                hvd.add_process_set(wrong)
        assert hvd.remove_process_set(added) and added.process_set_id is None
        assert not hvd.remove_process_set(added)
    assert not hvd.remove_process_set(hvd.global_process_set)
    with pytest.raises(hvd.HorovodInternalError, match="disagree on the ranks"):
        hvd.add_process_set([hvd.rank()])


@pytest.mark.slow
@on_ranks("3-mpi")
def test_removed_sets_do_not_use_up_mpis_communicators():
    hvd.init(process_sets="dynamic")
    for _ in range(2100):
        added = hvd.add_process_set([0, 2])
        if added.included():
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum, process_set=added) == 2
        hvd.remove_process_set(added)
