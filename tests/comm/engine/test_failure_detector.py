"""Waits end when a rank leaves, is interrupted, dies or is late."""

import os
import signal
import time

import pytest
import torch

import dpl
from dpl.comm.engine.failure_detector import Notice, Wait, find_cycle
from dpl_launcher.runtime import env_vars
from support.ranks import on_ranks, wait_for

everywhere = on_ranks("3-shm", "3-mpi", "2+1", "3-gloo", "2+1-torchrun")


def init_again(**environment):
    backend = dpl.stats()["backend"]
    dpl.shutdown()
    os.environ.update(environment)
    dpl.init(backend)


@everywhere
def test_a_rank_that_left_is_named():
    dpl.barrier()
    if dpl.rank() == 2:
        return
    for call in (dpl.barrier, lambda: dpl.recv(torch.ones(1), 2)):
        words = r"rank 2 \(on .*\) ended.*test_failure_detector.py"
        with pytest.raises(dpl.PeerError, match=words) as caught:
            call()
        assert caught.value.ranks == (2,)


@everywhere
@pytest.mark.parametrize("in_a_pair", [False, True])
def test_a_rank_that_gave_up_on_it_and_left_too_is_not_named(tmp_path, in_a_pair):
    dpl.barrier()
    if dpl.rank() == 0:
        with pytest.raises(dpl.PeerError):
            dpl.recv(torch.ones(1), 2) if in_a_pair else dpl.barrier()
        dpl.shutdown()
        (tmp_path / "0 left").touch()
    elif dpl.rank() == 1:
        wait_for(tmp_path / "0 left")
        with pytest.raises(dpl.PeerError, match=r"^rank 2 .* ended") as caught:
            dpl.barrier()
        assert caught.value.ranks == (2,)


@everywhere
def test_ranks_that_do_not_need_the_one_that_left_go_on():
    pair = dpl.new_group([0, 1])
    if dpl.rank() < 2:
        time.sleep(0.3 * dpl.rank())
        assert dpl.allreduce(torch.ones(1), group=pair) == 2


@on_ranks("3-shm", slow=("3-mpi", "2+1", "3-gloo", "2+1-torchrun"))
@pytest.mark.parametrize("own_deadline", [True, False])
def test_the_deadline_names_the_late_rank(tmp_path, own_deadline):
    """With no deadline of its own, rank 2 learns the cause when rank 0 leaves."""
    rank = dpl.rank()
    init_again(DPL_STALL_TIMEOUT="2" if own_deadline or rank == 0 else "0")
    if rank == 1:
        wait_for(tmp_path / "0")
        wait_for(tmp_path / "2")
        return
    try:
        with pytest.raises(dpl.StallError, match=r"^rank 1 .* within 2 s.*barrier") as caught:
            dpl.barrier()
    finally:
        (tmp_path / str(rank)).touch()
    assert caught.value.ranks == (1,)
    if own_deadline:
        wait_for(tmp_path / "0")
        wait_for(tmp_path / "2")


@pytest.mark.slow
@on_ranks("2-shm", "2-mpi")
def test_a_signal_ends_a_wait_and_the_peer_is_told(tmp_path):
    if dpl.rank() == 1:
        wait_for(tmp_path / "interrupted")
        with pytest.raises(dpl.PeerError, match=r"rank 0 .* was interrupted"):
            dpl.allreduce(torch.ones(1 << 20))
        (tmp_path / "told").touch()
    else:
        earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            dpl.allreduce(torch.ones(1 << 20))
        signal.signal(signal.SIGALRM, earlier)
        (tmp_path / "interrupted").touch()
        with pytest.raises(dpl.DplError, match="KeyboardInterrupt interrupted"):
            dpl.barrier()
        wait_for(tmp_path / "told")
    init_again()
    assert dpl.allreduce(torch.ones(1)) == 2


def waiting(scheduler, *ranks, entered=None, busy=()):
    wait = Wait(scheduler, 1, ranks, "user", "text", "", blocks_rank=True)
    return Notice(0, {scheduler: 1} | (entered or {}), {}, frozenset(busy), wait)


def test_find_cycle():
    ring = {0: waiting("a", 0, 1), 1: waiting("b", 1, 2), 2: waiting("c", 2, 0)}
    assert find_cycle(1, ring) == [1, 2, 0]
    assert find_cycle(0, ring | {2: Notice(0, {}, {})}) is None
    assert find_cycle(0, ring | {2: waiting("c", 2, 0, entered={"b": 1})}) is None
    assert find_cycle(0, ring | {2: waiting("c", 2, 0, busy=["b"])}) is None


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_deadline_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("DPL_STALL_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"DPL_STALL_TIMEOUT .* not '{text}'"):
        env_vars.stall_limits()
