from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dpl
from support.process_groups import on_dpl_backend
from support.ranks import wait_for


@on_dpl_backend("3-shm", "3-mpi", "2+1", "3-gloo")
def test_all_ranks_learn_who_was_late_and_the_group_goes_on(tmp_path):
    if dpl.rank():
        wait_for(tmp_path / "raised")
    with pytest.raises(dpl.StallError, match=r"ranks 1, 2 failed to pass .*barrier\.py") as caught:
        dist.monitored_barrier(timeout=timedelta(seconds=0.05), wait_all_ranks=True)
    (tmp_path / "raised").touch()
    assert caught.value.ranks == (1, 2)
    dist.monitored_barrier()
    dist.all_reduce(total := torch.ones(()))
    assert total == 3


@on_dpl_backend("3-shm")
def test_nobody_passes_before_all_have_come_and_a_rank_that_has_ended_is_named(tmp_path):
    (tmp_path / str(dpl.rank())).touch()
    dist.monitored_barrier(timeout=60.0)
    assert len(list(tmp_path.iterdir())) == 3
    if dpl.rank() == 1:
        return dpl.shutdown()
    with pytest.raises(dpl.StallError, match="rank 1 failed to pass"):
        dist.monitored_barrier()
