"""Matching, mismatches and asynchronous operations, on real ranks."""

import random
import threading
import time

import pytest
import torch

import dpl
from dpl.comm import builders
from dpl.comm.world import scheduler_of
from support.ranks import on_ranks

everywhere = on_ranks("3-shm", "3-mpi", "2+1", "3-gloo", "2+1-torchrun")


def assert_still_usable():
    assert dpl.allreduce(torch.ones(1)) == dpl.size()


@everywhere
def test_a_mismatch_shows_both_sides_and_blames_the_minority():
    odd = dpl.rank() == 0
    cases = {
        r"shape in allreduce.*\(3, 2\).*\(2, 3\)": lambda: dpl.allreduce(
            torch.ones((3, 2) if odd else (2, 3))
        ),
        "dtype in allgather.*int32.*float32": lambda: dpl.allgather(
            torch.ones(2, dtype=torch.int32 if odd else torch.float32)
        ),
        "op in allreduce.*max.*sum": lambda: dpl.allreduce(torch.ones(9), "max" if odd else "sum"),
        "root in broadcast.*root=1.*root=0": lambda: dpl.broadcast(torch.ones(1), int(odd)),
        "ranks in new_group": lambda: dpl.new_group([0] if odd else [1]),
        "which operation.*barrier.*allreduce": lambda: (
            dpl.barrier() if odd else dpl.allreduce(torch.ones(1 << 20))
        ),
    }
    for words, call in cases.items():
        with pytest.raises(dpl.MismatchError, match=f"(?s){words}") as caught:
            call()
        assert caught.value.ranks == (0,)
        assert str(caught.value).count("test_scheduler.py:") in (2, 3)
        assert_still_usable()


@everywhere
def test_a_failed_allreduce_leaves_its_tensor_alone():
    tensor = torch.ones(4 + dpl.rank())
    with pytest.raises(dpl.MismatchError):
        dpl.allreduce(tensor)
    assert (tensor == 1).all()


@everywhere
def test_waits_on_different_channels_fail_at_once():
    with pytest.raises(dpl.MismatchError, match=r"(?s)never match.*barrier.*average") as caught:
        dpl.average(1.0) if dpl.rank() == 2 else dpl.barrier()
    assert caught.value.ranks == (2,)
    assert_still_usable()


@everywhere
def test_send_and_recv_that_do_not_fit_fail_on_both_ends():
    if dpl.rank() != 1:
        with pytest.raises(dpl.MismatchError, match="shape in send/recv"):
            dpl.send(torch.ones(2), 2) if dpl.rank() == 0 else dpl.recv(torch.ones(3), 0)
        with pytest.raises(dpl.MismatchError, match="never match"):
            dpl.recv(torch.ones(2), 2 - dpl.rank())
    assert_still_usable()


@everywhere
def test_a_cycle_of_sends_fails_on_all_its_ranks():
    with pytest.raises(dpl.MismatchError, match=r"(?s)never match.*src=2, dst=0.*only once"):
        dpl.send(torch.ones(1), (dpl.rank() + 1) % 3)
    assert_still_usable()


@everywhere
def test_waits_in_different_groups_fail():
    pair = dpl.new_group([0, 1])
    with pytest.raises(dpl.MismatchError, match=r"(?s)never match.*allreduce"):
        dpl.allreduce(torch.ones(1), group=pair) if dpl.rank() == 1 else dpl.barrier()
    assert_still_usable()
    if dpl.rank() < 2:
        assert dpl.allreduce(torch.ones(1), group=pair) == 2


@everywhere
def test_a_chain_of_waits_that_ends_in_a_slow_rank_is_no_cycle():
    tensor = torch.tensor(float(dpl.rank()))
    if dpl.rank() == 0:
        time.sleep(0.5)
    else:
        dpl.recv(tensor, dpl.rank() - 1)
    if dpl.rank() < 2:
        dpl.send(tensor, dpl.rank() + 1)
    dpl.barrier()
    assert tensor == 0


@everywhere
def test_channels_match_in_any_order():
    scheduler, shuffler = scheduler_of(None), random.Random(dpl.rank())
    names = shuffler.sample(range(40), 40)
    started = {}
    for name in names:
        tensor = torch.full((1 + 1000 * name,), float(name))
        started[name] = scheduler.submit(builders.Allreduce(scheduler, name, tensor, "sum"))
    for name in shuffler.sample(names, 40):
        assert (scheduler.wait(started[name]) == 3 * name).all()


@everywhere
def test_work_goes_on_with_no_further_call():
    scheduler = scheduler_of(None)
    operation = scheduler.submit(builders.Allreduce(scheduler, "alone", torch.ones(1 << 20), "sum"))
    while not operation.done:
        time.sleep(0.001)
    assert (operation.result == 3).all()


@everywhere
def test_an_unmatched_operation_holds_up_nothing_not_even_shutdown():
    scheduler = scheduler_of(None)
    if dpl.rank() == 1:
        lonely = scheduler.submit(builders.barrier("lonely"))
    for _ in range(5):
        assert_still_usable()
    dpl.shutdown()
    if scheduler.rank == 1:
        with pytest.raises(dpl.DplError):
            scheduler.wait(lonely)


@everywhere
def test_threads_that_wait_in_different_orders_are_no_mismatch():
    scheduler, results = scheduler_of(None), []

    def reduce(name):
        time.sleep(0.1 * ((name + dpl.rank()) % 2))
        results.append(
            scheduler.run(builders.Allreduce(scheduler, name, torch.ones(1), "sum")).item()
        )

    threads = [threading.Thread(target=reduce, args=(name,)) for name in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [3, 3]
