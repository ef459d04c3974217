import os
import time

import pytest
import torch

import dpl
from support.ranks import on_ranks, wait_for


def restart_with(**variables):
    dpl.shutdown()
    os.environ.update(variables)
    dpl.init()


def log(path, text):
    with path.open("a") as file:
        file.write(f"{text}\n")


@pytest.mark.parametrize("per", ["job", "host"])
@on_ranks("3-shm", "2+1", "3-gloo")
def test_the_first_ranks_have_left_before_the_others_enter_and_all_go_on_together(tmp_path, per):
    leads = (dpl.rank() if per == "job" else dpl.local_rank()) == 0
    leaders = dpl.allgather_object(leads).count(True)
    with dpl.first(per):
        time.sleep(0.1 if leads else 0.03)
        log(tmp_path / "log", leads)
    assert (tmp_path / "log").read_text().split() == ["True"] * leaders + ["False"] * (3 - leaders)


@pytest.mark.parametrize("culprit", [0, 2])
@on_ranks("3-shm")
def test_a_rank_that_raises_is_named_on_the_others_and_the_job_goes_on(culprit):
    rank, entered = dpl.rank(), []
    failure = f"rank {culprit} failed in .*OSError: no space"
    with pytest.raises(OSError if rank == culprit else dpl.PeerError) as caught, dpl.first():
        entered.append(rank)
        if rank == culprit:
            raise OSError("no space")
    assert rank == culprit or (caught.match(failure) and caught.value.ranks == (culprit,))
    assert dpl.allgather_object(entered) == ([[0], [1], [2]] if culprit else [[0], [], []])


@on_ranks("3-shm")
def test_a_first_rank_that_ends_in_the_block_is_noticed():
    if dpl.rank() == 0:
        with pytest.raises(SystemExit), dpl.first():
            raise SystemExit
    else:
        with pytest.raises(dpl.PeerError, match=r"rank 0 .* ended"), dpl.first():
            pytest.fail("entered the block")


@on_ranks("3-shm")
def test_a_collective_in_the_block_is_an_error_on_all_ranks():
    rank = dpl.rank()
    for collective in (
        dpl.barrier,
        lambda: dpl.average(1.0),  # on another channel
        lambda: rank and dpl.allreduce(torch.ones(1)),  # must not meet rank 0's next one
    ):
        message = r"(?s)test_first\.py.*the block can hold no collective"
        with pytest.raises(dpl.MismatchError, match=message), dpl.first():
            collective()
        assert dpl.allreduce(torch.ones(1)) == 3


@on_ranks("3-shm", "2+1")
def test_blocks_nest(tmp_path):
    with dpl.first(), dpl.first(per="host"), dpl.first():
        time.sleep(0.02 * (3 - dpl.rank()))
        log(tmp_path / "log", dpl.rank())
    first, *others = (tmp_path / "log").read_text().split()
    assert (first, sorted(others)) == ("0", ["1", "2"])
    assert dpl.local_size() == 3 or others == ["2", "1"]


@pytest.mark.slow
@on_ranks("2-shm")
def test_the_block_may_outlast_the_stall_timeout():
    restart_with(DPL_STALL_TIMEOUT="2")
    with dpl.first():
        time.sleep(0 if dpl.rank() else 3)
    assert dpl.allreduce(torch.ones(1)) == 2


@on_ranks("2-shm")
def test_its_own_timeout_ends_the_wait(tmp_path):
    if dpl.rank() == 0:
        with pytest.raises(dpl.PeerError), dpl.first():
            wait_for(tmp_path / "raised")
        return
    try:
        with pytest.raises(dpl.StallError, match=r"timeout of 0\.1 s"), dpl.first(timeout=0.1):
            pytest.fail("entered the block")
    finally:
        (tmp_path / "raised").touch()


@on_ranks("2-shm")
def test_bad_arguments():
    with pytest.raises(ValueError, match="not 'node'"), dpl.first("node"):
        pass
    with pytest.raises(ValueError, match="positive number"), dpl.first(timeout=0):
        pass
    with pytest.raises(dpl.MismatchError, match="per"), dpl.first(["job", "host"][dpl.rank()]):
        pass
