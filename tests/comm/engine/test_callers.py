"""Threads that race in one group fail, and all other uses of threads go on working."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import dpl
import dpl.compat.horovod.torch as hvd
from dpl.comm.world import scheduler_of
from support.oracle import Together, assert_trains_as_one, prepared, train
from support.process_groups import on_dpl_backend
from support.ranks import on_ranks, wait_for

everywhere = on_ranks("3-shm", slow=("2-mpi", "2+1"))
VALUES = (1.0, 1000.0)
REMEDY = r"(?s)several threads use one group.*on thread.*dpl\.new_group\(range\(dpl.size\(\)\)\)"


def summed(value, group=None):
    return dpl.allreduce(torch.tensor(value), group=group).item()


def own_order(items):
    """Rank 1 goes backwards."""
    return list(items)[:: -1 if dpl.rank() == 1 else 1]


def in_threads(work, values, start_order=list):
    """Runs work(value) on a thread each, and returns each one's result or error."""
    outcomes = {}

    def record(value):
        try:
            outcomes[value] = work(value)
        except Exception as error:
            outcomes[value] = error

    threads = [threading.Thread(target=record, args=(value,)) for value in values]
    for thread in start_order(threads):
        thread.start()
    for thread in threads:
        thread.join()
    return [outcomes[value] for value in values]


def in_pool(work, values):
    """Each task has begun before the next is given, so the workers get them in order."""
    begun, futures = threading.Semaphore(0), []

    def task(value):
        begun.release()
        return work(value)

    with ThreadPoolExecutor(len(values)) as pool:
        for value in values:
            futures.append(pool.submit(task, value))
            begun.acquire()
    return [future.exception() or future.result() for future in futures]


RUNNERS = {"threads": in_threads, "pool": in_pool}


class Turns:
    """Lets threads go in a given order. All are alive before the first goes, and until the last."""

    def __init__(self, order):
        self._order, self._changed = list(order), threading.Condition()
        self._all = threading.Barrier(len(set(order)))

    def taken_by(self, work):
        def in_turn(value):
            self._all.wait()
            try:
                results = []
                for _ in range(self._order.count(value)):
                    with self._turn(value):
                        results.append(work(value))
                return results
            finally:
                self._all.wait()

        return in_turn

    @contextlib.contextmanager
    def _turn(self, value):
        with self._changed:
            self._changed.wait_for(lambda: self._order[0] == value)
        try:
            yield
        finally:
            with self._changed:
                del self._order[0]
                self._changed.notify_all()


def crossing(work):
    """Makes the threads call in another order on rank 1, each while the one before is blocked."""
    first, _ = own_order(VALUES)
    scheduler = scheduler_of(None)
    both, done = threading.Barrier(2), threading.Event()

    def in_order(value):
        both.wait()
        while value != first and not scheduler.busy and not done.wait(0.001):
            pass
        try:
            return work(value)
        finally:
            done.set()

    return in_order


def assert_all_refused(outcomes):
    for outcome in outcomes:
        assert isinstance(outcome, dpl.MismatchError), outcome
        with pytest.raises(dpl.MismatchError, match=REMEDY):
            raise outcome
    assert summed(1.0) == dpl.size()


@everywhere
@pytest.mark.parametrize("how", RUNNERS)
def test_threads_that_cross_get_an_error_and_never_a_sum(how):
    assert_all_refused(RUNNERS[how](crossing(summed), VALUES))


@everywhere
@pytest.mark.parametrize("how", RUNNERS)
def test_in_a_further_group_the_second_of_two_crossing_calls_fails(how):
    group = dpl.new_group(range(dpl.size()))
    work = Turns(own_order(VALUES)).taken_by(lambda value: summed(value, group))
    assert_all_refused(own_order(RUNNERS[how](work, VALUES))[1:])


@on_ranks("3-shm")
def test_a_pools_earlier_tasks_neither_hide_a_race_nor_look_like_one():
    groups = {value: dpl.new_group(range(dpl.size())) for value in VALUES}

    def outcomes(work, values):
        futures = [pool.submit(work, value) for pool, value in zip(pools, values, strict=True)]
        return [future.exception() or future.result() for future in futures]

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        pools = first, second
        for values in own_order(VALUES), own_order(VALUES[::-1]), own_order(VALUES):
            apart = Turns(VALUES).taken_by(lambda value: summed(value, groups[value]))
            assert outcomes(apart, values) == [[value * dpl.size()] for value in values]
        crossed = Turns(own_order(VALUES)).taken_by(lambda value: summed(value, groups[1.0]))
        assert_all_refused(own_order(outcomes(crossed, VALUES))[1:])


@everywhere
def test_a_thread_more_on_one_rank_hides_nothing():
    if dpl.rank() == 0:
        threading.Thread(target=int).start()
    assert_all_refused(in_threads(crossing(summed), VALUES))


@everywhere
@pytest.mark.parametrize("next_is_late", [False, True])
def test_a_thread_that_calls_before_the_next_has_started_is_told_apart(next_is_late):
    first_may_call = threading.Event()

    def work(value):
        if dpl.rank() == 1 and value == VALUES[0]:
            first_may_call.wait()
        return summed(value)

    def once_the_ranks_have_compared(threads):
        rounds = scheduler_of(None).rounds
        earlier = rounds.finished
        yield from threads[: 2 if dpl.rank() == 1 else 1]
        while rounds.finished == earlier:
            time.sleep(0.001)
        first_may_call.set()
        if next_is_late:  # so both of rank 1's threads have called while the others have one
            threads[0].join()
        yield from threads[2 if dpl.rank() == 1 else 1 :]

    assert_all_refused(in_threads(work, VALUES, once_the_ranks_have_compared))


@everywhere
def test_names_play_no_part():
    def named_at_random(threads):
        for number, thread in own_order(enumerate(threads)):
            thread.name = f"dpl-{number}-of-{dpl.rank()}"
        return threads

    assert_all_refused(in_threads(crossing(summed), VALUES, named_at_random))
    sums = in_threads(Turns(VALUES).taken_by(summed), VALUES, named_at_random)
    assert sums == [[value * dpl.size()] for value in VALUES]


@everywhere
def test_two_calls_in_opposite_orders_fail_although_their_threads_never_overlap():
    def on_main():
        return dpl.allreduce(torch.tensor(1.0))

    first, second = own_order([on_main, lambda: in_threads(summed, [1.0])[0]])
    first()
    with pytest.raises(dpl.MismatchError, match=REMEDY):
        raise second()


@everywhere
def test_threads_of_one_task_that_are_blocked_together_fail_whatever_their_order(tmp_path):
    if dpl.rank() == 0:
        scheduler = scheduler_of(None)

        def work(value):
            while value == VALUES[1] and not scheduler.urgent:
                threading.Event().wait(0.001)
            return summed(value)

        def watch():
            while not scheduler.busy:
                threading.Event().wait(0.001)
            (tmp_path / "both").touch()

        threading.Thread(target=watch).start()
        outcomes = in_threads(work, VALUES)
    else:
        wait_for(tmp_path / "both")
        outcomes = [in_threads(summed, [value])[0] for value in VALUES]
    assert_all_refused(outcomes[1:])


@everywhere
def test_the_main_thread_can_cross_with_another():
    work = crossing(summed)
    with ThreadPoolExecutor(1) as pool:
        logged = pool.submit(work, VALUES[1])
        with pytest.raises(dpl.MismatchError) as caught:
            work(VALUES[0])
    assert_all_refused([caught.value, logged.exception()])


@everywhere
def test_threads_are_named_as_the_cause_of_different_shapes():
    work = crossing(lambda value: dpl.allreduce(torch.ones(int(value))))
    assert_all_refused(in_threads(work, VALUES))


@everywhere
def test_a_lock_without_an_order_does_not_help():
    os.environ["DPL_STALL_WARNING"] = "0.1"
    assert_all_refused(in_threads(Turns(own_order(VALUES)).taken_by(summed), VALUES))


@everywhere
def test_a_group_for_each_thread_mends_the_race():
    groups = {value: dpl.new_group(range(dpl.size())) for value in VALUES}
    sums = in_threads(lambda v: {summed(v, groups[v]) for _ in range(20)}, VALUES, own_order)
    assert sums == [{value * dpl.size()} for value in VALUES]


@everywhere
@pytest.mark.parametrize("how", RUNNERS)
def test_threads_with_groups_of_their_own_may_wait_for_each_other(how):
    groups = {value: dpl.new_group(range(dpl.size())) for value in VALUES}
    work = Turns(VALUES * 2).taken_by(lambda value: summed(value, groups[value]))
    assert RUNNERS[how](work, own_order(VALUES)) == [
        [value * dpl.size()] * 2 for value in own_order(VALUES)
    ]


@everywhere
@pytest.mark.parametrize("how", RUNNERS)
def test_a_groups_thread_need_not_be_the_same_one_on_all_ranks(how):
    groups = {VALUES[0]: None, VALUES[1]: dpl.new_group(range(dpl.size()))}
    both = threading.Barrier(2)

    def work(value):
        both.wait()
        total = summed(value, groups[value])
        both.wait()
        return total

    assert RUNNERS[how](work, own_order(VALUES)) == [
        value * dpl.size() for value in own_order(VALUES)
    ]


@everywhere
@pytest.mark.parametrize("how", RUNNERS)
def test_threads_may_take_turns(how):
    values = (1.0, 20.0, 300.0)
    sums = RUNNERS[how](Turns([*values, 300.0, 1.0, 1.0, 20.0]).taken_by(summed), values)
    assert [set(each) for each in sums] == [{value * dpl.size()} for value in values]


@everywhere
def test_threads_may_follow_each_other_and_meet_another_ranks_main_thread():
    for value in range(6):
        on_main = dpl.rank() == value % 4
        assert (summed(value) if on_main else in_threads(summed, [value])[0]) == value * dpl.size()


@everywhere
def test_a_pool_may_give_a_task_to_any_worker():
    busy = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        for task in own_order([busy.wait, lambda: summed(1.0)]):
            future = pool.submit(task)
            if task != busy.wait:
                total = future
        outcome = total.exception() or total.result()
        busy.set()
    assert outcome == dpl.size()


@everywhere
def test_one_thread_may_send_while_another_receives():
    after, before = (dpl.rank() + 1) % dpl.size(), (dpl.rank() - 1) % dpl.size()

    def work(sends):
        own = torch.tensor(dpl.rank())
        return dpl.send(own, after) if sends else dpl.recv(own, before).item()

    assert in_threads(work, [True, False]) == [None, before]


@pytest.mark.slow
@on_ranks("3-shm", slow=("2-mpi", "3-sim"))
def test_a_logging_thread_may_run_beside_training():
    def script(run):
        model, optimizer = prepared(run)
        if run.alone:
            return train(run, model, optimizer)
        with ThreadPoolExecutor(1) as pool:
            logged = pool.submit(lambda: [summed(float(n)) for n in range(30)])
            train(run, model, optimizer)
        assert logged.result() == [n * dpl.size() for n in range(30)]
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm", slow=("2-mpi",))
def test_a_waiting_helper_does_not_stand_in_for_a_rank_at_weight_0():
    model, optimizer = prepared(Together({}))
    dpl.set_weight(dpl.rank() != 1)
    with ThreadPoolExecutor(1) as pool:
        if dpl.rank() == 1:
            logged = pool.submit(summed, 1.0)
            time.sleep(0.3)  # the others are in their pass by now, and this rank's is yet to come
        model(torch.ones(2, 6, dtype=torch.float64)).sum().backward()
        optimizer.step()
        if dpl.rank() != 1:
            logged = pool.submit(summed, 1.0)
    assert logged.result() == dpl.size()
    weight = model[0].weight.detach()
    assert torch.equal(dpl.allreduce(weight.clone(), "max"), weight)


@on_ranks("3-shm")
def test_horovods_names_may_come_from_any_thread():
    hvd.init()
    try:
        named = in_threads(
            lambda v: hvd.allreduce(torch.tensor(v), name=str(v)).item(), own_order(VALUES)
        )
        assert named == own_order(VALUES)
        unnamed = in_threads(crossing(lambda v: hvd.allreduce(torch.tensor(v))), VALUES)
        assert all("several threads" in str(outcome) for outcome in unnamed)
    finally:
        hvd.shutdown()


@on_dpl_backend("3-shm")
def test_torchs_groups_are_told_apart_although_they_share_their_ranks():
    groups = {VALUES[0]: None, VALUES[1]: dist.new_group()}
    both = threading.Barrier(2)

    def work(value, group=None):
        dist.all_reduce(total := torch.tensor(value), group=group)
        return total.item()

    def apart(value):
        both.wait()
        total = work(value, groups[value])
        both.wait()
        return total

    assert in_threads(apart, own_order(VALUES)) == [3 * value for value in own_order(VALUES)]
    assert_all_refused(in_threads(crossing(work), VALUES))
