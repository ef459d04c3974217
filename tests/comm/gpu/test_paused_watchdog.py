import os
import threading
from unittest import mock

import pytest
import torch

import dpl
from dpl_launcher.runtime import deadline_clock
from support.double import libnccl
from support.ranks import on_ranks


@pytest.mark.slow
@on_ranks("3-sim")
def test_the_watchdogs_deadline_stands_still_while_the_job_is_paused():
    rank = dpl.rank()
    dpl.shutdown()
    with mock.patch.dict(os.environ, DPL_STALL_TIMEOUT="2" if rank == 0 else "0"):
        deadline_clock.set_paused(True)
        dpl.init("nccl")
    dpl.allreduce(torch.ones(1, device=dpl.device())).item()
    resume = threading.Timer(3, deadline_clock.set_paused, [False])
    resume.start()
    with mock.patch.object(libnccl, "mute", rank == 1):  # its kernel never starts
        dpl.allreduce(torch.ones(1, device=dpl.device())).item()
    was_paused = deadline_clock.is_paused()
    resume.join()
    with pytest.raises(dpl.StallError):
        dpl.barrier()
    dpl.shutdown()
    dpl.init("nccl")
    assert rank != 0 or not was_paused
