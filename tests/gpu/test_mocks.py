"""The mocks can fail: a program that would go wrong on a GPU goes wrong on them."""

import ctypes
import errno
import os
import subprocess
import sys

import pytest
import torch

import dpl
from support import cuda_mock
from support.oracle import assert_trains_as_one, prepared, train
from support.ranks import ON_MOCKS, on_ranks

pytestmark = pytest.mark.skipif(not ON_MOCKS, reason="needs scripts/mock-gpus")

# One process drives both ranks, which needs no torch. The arguments are rank 1's count and op.
TWO_ALL_REDUCES = """
import sys, threading
from ctypes import CDLL, byref, c_double, c_void_p, sizeof
from cupy.cuda import nccl

runtime, ANY_DIRECTION = CDLL("libcudart.so.13"), 4

def run(rank, count, op):
    values, address = (c_double * count)(*[1 + rank] * count), c_void_p()
    runtime.cudaSetDevice(rank)
    runtime.cudaMalloc(byref(address), sizeof(values))
    runtime.cudaMemcpy(address, values, sizeof(values), ANY_DIRECTION)
    comm, op = nccl.NcclCommunicator(2, meeting, rank), getattr(nccl, f"NCCL_{op}")
    comm.allReduce(address.value, address.value, count, nccl.NCCL_FLOAT64, op, 0)
    error = runtime.cudaMemcpy(values, address, sizeof(values), ANY_DIRECTION)
    return "error" if error else list(values)

meeting = nccl.get_unique_id()
peer = threading.Thread(target=run, args=(1, int(sys.argv[1]), sys.argv[2]))
peer.start()
print(run(0, 2, "SUM"))
peer.join()
"""


def training(run):
    return train(run, *prepared(run, kind=torch.optim.SGD), steps=3)


# A step gives the default stream far more pieces of work than the others.
@pytest.mark.parametrize(("late", "microseconds"), [("DEFAULT", 4000), ("OTHERS", 50000)])
@pytest.mark.fresh_engine
@on_ranks("2-gpu")
def test_training_is_right_on_a_late_stream_and_wrong_if_waits_are_ignored(late, microseconds):
    with cuda_mock.setting(f"CUDA_MOCK_LAG_{late}", microseconds):
        assert_trains_as_one(training)
        wrong = pytest.raises((AssertionError, dpl.MismatchError), match=r"not close|drifted")
        with cuda_mock.setting("CUDA_MOCK_IGNORE_WAITS", 1), wrong:
            assert_trains_as_one(training)
    torch.cuda.synchronize()


@on_ranks("2-gpu")
def test_the_host_runs_ahead_and_pinned_memory_is_read_late():
    source = torch.zeros(4).pin_memory()
    gate = ctypes.create_string_buffer(32)  # a sem_t at zero, which holds the stream
    libc, stream = ctypes.CDLL(None), torch.cuda.current_stream()
    libc.sem_init(gate, 0, 0)
    libc.cudaLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), libc.sem_wait, gate)
    try:
        copy = source.to(dpl.device(), non_blocking=True)
        assert not stream.query()
        source.fill_(7)
    finally:
        libc.sem_post(gate)
    assert copy.tolist() == [7] * 4


@on_ranks("2-gpu")
def test_the_host_cannot_read_device_memory(tmp_path):
    def write_out(tensor):
        """The kernel reads it for us, and so reports an error where a plain read would crash."""
        with open(tmp_path / str(dpl.rank()), "wb", buffering=0) as file:
            return file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))

    values = torch.ones(4)
    assert write_out(values.pin_memory()) == values.nbytes
    with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
        write_out(values.to(dpl.device()))


@on_ranks("2-gpu")
def test_kernels_transfers_and_waits_of_the_host_are_counted():
    values = torch.ones(1000, device=dpl.device())
    dpl.allreduce(values).cpu()  # so that the communicator is up
    before = cuda_mock.counts()
    product = values * values
    after_kernel = cuda_mock.counts()
    dpl.allreduce(product).cpu()
    after = cuda_mock.counts()
    assert (after_kernel["kernel"], after_kernel["sync"]) == (before["kernel"] + 1, before["sync"])
    assert after["nccl bytes"] - before["nccl bytes"] == values.nbytes
    assert after["sync"] > before["sync"]


@pytest.mark.real_gpus
@pytest.mark.parametrize(("count", "op"), [(2, "SUM"), (3, "SUM"), (2, "MAX")])
def test_nccl_calls_that_do_not_match_are_noticed(count, op):
    command = [sys.executable, "-c", TWO_ALL_REDUCES, str(count), op]
    both_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1"}  # gpu-check's rehearsal shows only one
    job = subprocess.run(command, capture_output=True, text=True, timeout=120, env=both_gpus)
    if (count, op) == (2, "SUM"):
        assert (job.stdout, job.stderr) == ("[3.0, 3.0]\n", "")
    else:
        assert job.stdout == "error\n", job.stderr
        assert " met all-reduce of " in job.stderr
