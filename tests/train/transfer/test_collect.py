"""Each rank's value reaches rank 0 as it was, through a buffer that is smaller than its tensors."""

from unittest import mock

import torch
from torch.testing import assert_close

import dpl
from dpl.comm import world
from dpl.comm.engine.operation import Header
from dpl.train.transfer import buffers
from dpl.train.transfer.collect import collect
from dpl.train.transfer.transfers import Transfers
from support.ranks import on_ranks


def value_of(rank, device="cpu"):
    base = torch.arange(35.0 * rank).view(5, 7 * rank) + rank  # rank 0's is empty
    plain = [each.to(device) for each in (base.T, base > 9, base.sum().double())]
    return {
        "plain": plain,
        "tied": plain[0].detach(),
        "gaps": base[::2],
        "sparse": base.to_sparse(),
    }


@on_ranks("3-shm", "3-sim", slow=("2-mpi", "3-gloo", "2+2"))
def test_it_arrives_on_rank_0_alone():
    transfers = Transfers(world.scheduler_of(None), Header(world.USER, "save"))
    with mock.patch.object(buffers, "BUFFER_BYTES", 50):
        found = dict(collect(transfers, value_of(dpl.rank(), dpl.device())))
    assert_close(found, {} if dpl.rank() else {n: value_of(n) for n in range(dpl.size())})
    for value in found.values():
        assert value["tied"].data_ptr() == value["plain"][0].data_ptr()
