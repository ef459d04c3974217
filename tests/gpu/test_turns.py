"""Groups that run on different threads still reach every GPU in one order."""

import contextlib
import threading
from unittest import mock

import torch

import dpl
from dpl.comm.backend import Reduction
from dpl.comm.operation import Header, Operation
from dpl.comm.turns import Turns
from dpl.comm.world import lane_of
from gpu import double
from ranks import on_ranks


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

        return lane_of(group), lane_of(group).submit(Operation(Header("test", "sum"), run))

    started = [submit(index, group) for index, group in enumerate(groups)]
    while not all(operation.done for _, operation in started):
        threading.Event().wait(0.001)
    return [lane.wait(operation)[0].item() for lane, operation in started]


@on_ranks("3-sim", "2-gpu")
def test_groups_that_the_ranks_reach_in_opposite_orders():
    groups = None, dpl.new_group(range(dpl.size()))
    for head_start in (0.02, 0.002, 0) * 4:
        assert reduce_in_two_groups(groups, head_start) == [dpl.size(), 2 * dpl.size()]


@on_ranks("3-sim")
def test_the_double_notices_launches_out_of_turn():
    groups = None, dpl.new_group(range(dpl.size()))
    reduce_in_two_groups(groups, 0)
    with mock.patch.object(Turns, "begin_on", lambda *_: None):
        reduce_in_two_groups(groups, 0)
        assert "race: ncclAllReduce" in double.take_faults()[0]
        with mock.patch.object(Turns, "take", lambda *_: contextlib.nullcontext()):
            reduce_in_two_groups(groups, 60)
    assert any("mismatched order" in fault for fault in double.take_faults())
