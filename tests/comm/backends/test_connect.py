"""Ranks that cannot share memory fall back to the network, unless the job is strict."""

import os
from unittest import mock

import pytest
import torch

import dpl
from dpl.comm.backends import shm
from support.ranks import on_ranks


def sum_after_starting_again():
    dpl.shutdown()
    dpl.init("auto")
    return dpl.allreduce(torch.ones(())).item()


@on_ranks("2-shm")
def test_without_shared_memory():
    with mock.patch.object(shm, "anonymous_file", side_effect=OSError("no room")):
        with mock.patch.dict(os.environ, DPL_STRICT=""), pytest.warns(dpl.DplWarning, match="room"):
            assert sum_after_starting_again() == 2
        with mock.patch.dict(os.environ, DPL_STRICT="1"), pytest.raises(dpl.DplError, match="room"):
            sum_after_starting_again()
    assert sum_after_starting_again() == 2
