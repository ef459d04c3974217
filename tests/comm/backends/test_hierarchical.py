"""What is special across hosts. test_collectives.py runs its whole suite there too."""

from pathlib import Path

import psutil
import pytest
import torch

import dpl
from support.ranks import on_ranks


def link_bytes():
    counters = Path("/proc/net/dev").read_text().partition("eth0:")[2].split()
    return int(counters[0]) + int(counters[8])


def times_across(collective, tensor):
    """Takes the least of several tries, since on a busy host TCP may send a tenth again."""
    tries = []
    for _ in range(5):
        before = link_bytes()
        dpl.barrier()
        result = collective(tensor.clone())
        dpl.barrier()
        tries.append((link_bytes() - before) / tensor.nbytes)
    return min(tries), result


@pytest.mark.slow
@on_ranks("1+1", "2+2", "2+1")
def test_a_tensor_crosses_the_link_once_each_way_however_many_ranks():
    times, total = times_across(dpl.allreduce, torch.ones(4 << 20))
    assert 2 <= times < 2.2
    assert (total == dpl.size()).all()


@on_ranks("2+1")
@pytest.mark.slow
def test_tensors_past_2_gib():
    if dpl.broadcast_object(psutil.virtual_memory().available) < 10 << 30:
        pytest.skip("needs 10 GiB of free memory")
    length = 2**31 + 4099
    marks = torch.tensor([0, 2**30, 2**31 - 1, 2**31, length - 1])
    tensor = torch.zeros(length, dtype=torch.uint8)
    tensor[marks] = 1 + dpl.rank()
    dpl.allreduce(tensor)
    assert (tensor[marks] == 6).all() and not tensor[marks[-2] + 1 : -1].any()
    tensor[marks] = 10 + dpl.rank()
    assert (dpl.broadcast(tensor, 2)[marks] == 12).all()


@pytest.mark.slow
@on_ranks("1+1", "2+2", "2+1", "2+1-torchrun")
def test_a_reduce_scatter_sends_each_part_across_once():
    tensor = torch.arange(3 << 20, dtype=torch.float32) * (dpl.rank() + 1)
    times, part = times_across(dpl.reduce_scatter, tensor)
    assert 1 <= times < 1.1
    total = torch.arange(3 << 20) * float(sum(range(dpl.size() + 1)))
    torch.testing.assert_close(part, total.chunk(dpl.size())[dpl.rank()])
