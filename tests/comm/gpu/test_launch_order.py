"""Groups that run on different threads still reach every GPU in one order."""

import random
import threading
from unittest import mock

import torch

import dpl
from dpl.comm import builders
from dpl.comm.backends.base import Reduction
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.gpu.launch_order import NcclLaunchOrder
from dpl.comm.world import scheduler_of
from support import double
from support.ranks import on_ranks


def reduce_in_two_groups(groups, head_start):
    """Odd ranks let the first group go ahead, and even ranks the second."""
    launched = threading.Event()

    def submit(index, group):
        tensor = torch.full((4,), 1.0 + index, device=dpl.device())

        def run(comm, _):
            if index != dpl.rank() % 2:
                launched.wait(head_start)
            comm.allreduce([tensor], Reduction())
            launched.set()
            return tensor

        return scheduler_of(group), scheduler_of(group).submit(
            Operation(Header("test", "sum"), run)
        )

    started = [submit(index, group) for index, group in enumerate(groups)]
    while not all(operation.done for _, operation in started):
        threading.Event().wait(0.001)
    return [scheduler.wait(operation)[0].item() for scheduler, operation in started]


@on_ranks("3-sim", "2-gpu")
def test_groups_that_the_ranks_reach_in_opposite_orders():
    groups = None, dpl.new_group(range(dpl.size()))
    for head_start in (0.02, 0.002, 0) * 4:
        assert reduce_in_two_groups(groups, head_start) == [dpl.size(), 2 * dpl.size()]


@on_ranks("3-sim")
def test_another_group_waits_for_a_rank_that_has_yet_to_make_the_worlds_launch():
    """No lock is held then, and only the count of the world's launches shows who is behind."""
    groups = None, dpl.new_group(range(dpl.size()))
    reduce_in_two_groups(groups, 0)
    assert reduce_in_two_groups(groups, 0.3) == [3, 6]


@on_ranks("3-sim", "3-gpu", "3-shm", "3-mpi")
def test_overlapping_groups_in_any_order_with_resets_in_between():
    groups = [None, *map(dpl.new_group, ([0, 1], [1, 2], [0, 2]))]
    schedulers = [
        scheduler_of(group) for group in groups if group is None or dpl.rank() in group.ranks
    ]
    chance, plan = (
        random.Random(dpl.rank()),
        [(scheduler, n) for scheduler in schedulers for n in (1, 2)],
    )
    for round in range(8):
        started = []
        for scheduler, number in chance.sample(plan, len(plan)):
            if chance.random() < 0.05:
                scheduler.request_reset()
            tensor = torch.full((1,), number, device=dpl.device())
            started.append(
                (scheduler, number, scheduler.submit(builders.allgather(scheduler, number, tensor)))
            )
        if round % 4 == 0:
            dpl.reset()
        for scheduler, number, operation in chance.sample(started, len(started)):
            assert scheduler.wait(operation).tolist() == [number] * scheduler.size


def at_once(order, host, scheduler, launch, *arguments):
    launch(*arguments)


def following_nothing(order, *arguments, queue=NcclLaunchOrder.queue):
    order._latest = None
    queue(order, *arguments)


@on_ranks("3-sim")
def test_the_double_notices_launches_out_of_turn():
    groups = None, dpl.new_group(range(dpl.size()))
    reduce_in_two_groups(groups, 0)
    with mock.patch.object(NcclLaunchOrder, "queue", following_nothing):
        for _ in range(8):  # there is no race if one call has ended before the other begins
            reduce_in_two_groups(groups, 0)
        assert "race: ncclAllReduce" in double.take_faults()[0]
        with mock.patch.object(NcclLaunchOrder, "in_turn", at_once):
            reduce_in_two_groups(groups, 60)
    assert any("mismatched order" in fault for fault in double.take_faults())
