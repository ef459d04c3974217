"""Runs both sides of a comparison on the ranks of a shared job, which import the frameworks once.

The frameworks are imported only there, as they take seconds.
"""

import contextlib
import functools
import importlib.util
import os
import signal
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils import data

import dpl
from dpl.train.checkpoint.on_failure import ending
from support.ranks import on_ranks

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "NO"}
_OF_A_RANK = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "ACCELERATE_USE_CPU"
CPUS, GPUS = ("2-shm",), ("2-shm", "2-gpu")


def with_frameworks(*setups):
    """The test's body runs in a process group of dpl's, which no later test meets."""

    def decorate(test):
        @functools.wraps(test)
        def in_group(**arguments):
            os.environ.update(OFFLINE)
            _forget_accelerators()  # the docs' samples run in the same job
            place = {"rank": dpl.rank(), "world_size": dpl.size()}
            handler = signal.getsignal(signal.SIGTERM)
            with mock.patch.object(ending, "of_process"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the frameworks' tips. dpl's own are errors here.
                dist.init_process_group("dpl", store=dist.HashStore(), **place)
                try:
                    test(**arguments)
                finally:
                    dist.destroy_process_group()
                    signal.signal(signal.SIGTERM, handler)
                    _forget_accelerators()

        return pytest.mark.slow(on_ranks(*setups)(in_group))

    return decorate


def needs(*packages):
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")


def _forget_accelerators():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@contextlib.contextmanager
def one_process():
    """Inside, a framework finds no sign of other ranks."""
    world = dist.distributed_c10d._world
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        for name in _OF_A_RANK:
            os.environ.pop(name, None)
        stack.callback(setattr, world, "default_pg", world.default_pg)
        world.default_pg = None
        yield
    _forget_accelerators()


def on_gpu():
    return dpl.device().type == "cuda"


def assert_same(found, expected, tolerance=None):
    """The one process runs on the CPU, whose rounding differs more from a GPU's."""
    tolerance = tolerance or (2e-4 if on_gpu() else 1e-5)
    assert len(expected)
    assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def weights_of(model):
    """Also checks that the ranks have the same bits."""
    own = {name: each.detach().cpu().clone() for name, each in model.state_dict().items()}
    if dist.is_initialized():
        assert_close(own, dpl.broadcast_object(own), rtol=0, atol=0)
    return own


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self._samples = samples

    def __iter__(self):
        return iter(self._samples)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
