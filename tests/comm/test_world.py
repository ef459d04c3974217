"""Joining and leaving the job, choosing a backend, and resets."""

import contextlib
import gc
import os
import signal
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import dpl
from dpl.comm import builders
from dpl.comm.world import engine, scheduler_of
from support.double import libnccl
from support.ranks import on_ranks, wait_for

everywhere = on_ranks("1", "3-shm", "3-mpi", "2+1", "2+1-torchrun", "3-sim", "2-gpu")


def assert_usable(group=None):
    assert dpl.allreduce(torch.ones(1, device=dpl.device()), group=group).item() == dpl.size(group)


def resources():
    gc.collect()
    process = psutil.Process()
    counts = []
    for _ in range(5):  # a thread that looks for dead ranks opens their files for a moment
        counts.append(process.num_fds())
        time.sleep(0.01)
    return min(counts), threading.active_count(), len(libnccl.comms)


def assert_no_growth(held):
    """They may shrink, as what an earlier test has left ends meanwhile."""
    assert all(last <= second for second, last in zip(held[1], held[-1], strict=True)), held


@everywhere
def test_init_and_shutdown_may_be_repeated():
    backend, place = dpl.stats()["backend"], (dpl.rank(), dpl.size(), dpl.local_rank())
    held = []
    for _ in range(4):
        dpl.init()
        assert (dpl.rank(), dpl.size(), dpl.local_rank()) == place
        group = dpl.new_group(range(dpl.size()))
        scheduler_of(group).wait(scheduler_of(group).submit(builders.barrier("starts a thread")))
        assert_usable(group)
        dpl.shutdown()
        dpl.shutdown()
        held.append(resources())
        with pytest.raises(dpl.DplError, match=r"call dpl.init\(\) first"):
            dpl.rank()
        dpl.init(backend)
        with pytest.raises(dpl.DplError, match="has ended this group"):
            dpl.barrier(group=group)
    assert_no_growth(held)


@on_ranks("1", "2-shm")
def test_backends_by_name():
    with pytest.raises(dpl.DplError, match=r"runs on 'shm'; call dpl.shutdown\(\) first"):
        dpl.init("mpi")
    dpl.shutdown()
    with pytest.raises(ValueError, match="unknown backend 'ucc'; choose from auto, shm"):
        dpl.init("ucc")
    with pytest.raises(dpl.DplError, match=r"(?s)'nccl' is not available.*torch sees no GPU"):
        dpl.init("nccl")
    os.environ["DPL_BACKEND"] = " MPI "
    for asked, expected in ("auto", "mpi"), ("shm", "shm"):
        dpl.init(asked)
        assert dpl.stats()["backend"] == expected
        assert_usable()
        dpl.shutdown()


@on_ranks("2-shm")
def test_ranks_must_ask_for_one_backend():
    rank = dpl.rank()
    dpl.shutdown()
    with pytest.raises(dpl.MismatchError, match=r"(?s)different backends.*shm.*mpi"):
        dpl.init(["shm", "mpi"][rank])
    dpl.init()
    assert_usable()


@everywhere
def test_stats_count_calls_and_payload():
    dpl.allreduce(torch.ones(10, device=dpl.device()))
    dpl.broadcast(torch.ones(100, device=dpl.device()))
    dpl.barrier()
    sent = 0 if dpl.size() == 1 else 440 if dpl.rank() == 0 else 40
    expected = {"collectives": 3, "bytes_sent": sent, "generation": 1}
    assert expected.items() <= dpl.stats().items()


@on_ranks("2-shm", "2-mpi")
def test_a_forked_child_cannot_communicate_and_does_no_harm():
    rank = dpl.rank()
    if (child := os.fork()) == 0:
        status = 1
        try:
            assert dpl.rank() == rank
            for call in (dpl.barrier, dpl.reset, lambda: dpl.send(torch.ones(1), 1 - rank)):
                with pytest.raises(dpl.DplError, match="forked child"):
                    call()
            dpl.shutdown()
            with pytest.raises(dpl.DplError, match="forked child"):
                dpl.init()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_usable()


@on_ranks("2-shm", "2-mpi")
def test_a_collective_in_a_signal_handler_raises_and_does_not_hang(tmp_path):
    def handler(*_):
        with pytest.raises(dpl.DplError, match="signal handler"):
            dpl.barrier()
        (tmp_path / "refused").touch()

    if dpl.rank() == 0:
        earlier = signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        assert_usable()
        signal.signal(signal.SIGALRM, earlier)
    else:
        wait_for(tmp_path / "refused")
        assert_usable()


@on_ranks("2-shm")
def test_waiting_for_a_withdrawn_operation_raises_and_does_no_harm():
    scheduler = scheduler_of(None)
    scheduler.rounds.enqueue(operation := builders.barrier(dpl.rank()))
    scheduler.withdraw(operation)
    with pytest.raises(dpl.DplError, match="withdrawn"):
        scheduler.wait(operation)
    assert_usable()


@on_ranks("2-shm", "2-mpi")
def test_a_scheduler_that_breaks_just_after_negotiating_leaves_no_peer_waiting():
    scheduler = scheduler_of(None)
    carry_out, rows = scheduler.rounds._carry_out, torch.ones(1 + dpl.rank())

    def break_first(*arguments):
        scheduler.fail(dpl.DplError("as from another thread"))
        carry_out(*arguments)

    if dpl.rank() == 0:
        with (
            mock.patch.object(scheduler.rounds, "_carry_out", break_first),
            pytest.raises(dpl.DplError),
        ):
            dpl.allgather(rows)
        assert scheduler.rounds.finished < scheduler.rounds.entered
    else:
        with pytest.raises(dpl.PeerError, match="rank 0 "):
            dpl.allgather(rows)


@on_ranks("3-shm", "3-mpi", "2+1", "3-sim", "3-gpu")
def test_reset_keeps_groups_pairs_and_work_in_flight():
    group, scheduler = dpl.new_group([1, 2]), scheduler_of(None)
    for generation in (1, 2, 3):
        tensor = torch.full((3,), dpl.rank() + 1.0, device=dpl.device())
        if dpl.rank() < 2:
            dpl.send(tensor, 1) if dpl.rank() == 0 else dpl.recv(tensor, 0)
        if dpl.rank():
            assert_usable(group)
        assert dpl.stats()["generation"] == generation
        operation = builders.Allreduce(scheduler, "early", tensor, "sum")
        if dpl.rank():
            scheduler.submit(operation)
        dpl.reset()
        assert (scheduler.wait(operation) if dpl.rank() else scheduler.run(operation)).tolist() == [
            5
        ] * 3


@on_ranks("3-mpi", "2+1")
def test_a_message_that_shutdown_left_behind_reaches_no_later_group():
    backend = dpl.stats()["backend"]
    for members in ([0, 2], [1, 2], [1, 2]):
        group = dpl.new_group(members)
        if dpl.rank() in members:
            for _ in range(3):
                assert_usable(group)
        if members == [0, 2]:
            if dpl.rank() == 0:
                scheduler_of(group).submit(builders.barrier("never answered"))
                time.sleep(0.2)
            dpl.barrier()
        else:
            for _ in range(10 if dpl.rank() in members else 0):
                assert_usable(group)
        dpl.shutdown()
        dpl.init(backend)


@on_ranks("2-shm", "2-mpi", "3-sim")
@pytest.mark.slow
def test_a_thousand_resets_leak_nothing():
    tensor = torch.zeros(1, device=dpl.device())

    def reset_and_use(times):
        for _ in range(times):
            dpl.reset()
            dpl.allreduce(tensor)
            libnccl.log.clear()
        tensor.item()
        return resources(), psutil.Process().memory_info().vms

    before, memory_before = reset_and_use(50)
    after, memory_after = reset_and_use(1000)
    assert after == before
    assert memory_after - memory_before < 2 << 20
    assert dpl.stats()["generation"] == 1051


@everywhere
def test_a_freed_group_leaves_nothing():
    def cycle():
        group = dpl.new_group(range(min(1, dpl.size() - 1), dpl.size()))
        if dpl.rank() in group.ranks:
            assert_usable(group)
            scheduler_of(group).wait(scheduler_of(group).submit(builders.barrier("has a thread")))
        group.free()
        group.free()
        dpl.barrier()
        mapped = Path("/proc/self/maps").read_text().count("memfd:dpl-")
        return group, (*resources(), mapped, len(engine().schedulers))

    groups, held = zip(*(cycle() for _ in range(4)), strict=True)
    assert_no_growth(held)
    if dpl.rank() in groups[0].ranks:
        with pytest.raises(dpl.DplError, match=r"dpl group of rank.* has been freed"):
            dpl.barrier(group=groups[0])
    dpl.reset()
    assert_usable()


@pytest.mark.slow
@on_ranks("2-mpi")
def test_mpis_limit_on_groups_is_named_and_freeing_them_lifts_it():
    groups = []
    with pytest.raises(dpl.DplError, match=r"cannot make another communicator.*Call free\(\)"):
        for _ in range(2100):
            groups.append(dpl.new_group([0, 1]))
            assert_usable(groups[-1])
    for group in groups:
        group.free()
    for _ in range(2100):
        assert_usable(group := dpl.new_group([0, 1]))
        group.free()


@on_ranks("2-mpi", "3-shm", "3-gloo")
def test_a_failed_wait_does_not_keep_its_callers_objects():
    def attempt():
        model = torch.nn.Linear(2, 2)
        with contextlib.suppress(dpl.PeerError):
            if dpl.rank() == 0:
                dpl.allreduce(torch.ones(1))  # the others leave instead
        dpl.shutdown()
        return weakref.ref(model)

    backend = dpl.stats()["backend"]
    dpl.barrier()
    model = attempt()
    dpl.init(backend)
    gc.collect()
    assert model() is None
