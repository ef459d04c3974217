"""The double catches the faults that the other tests rely on it to catch."""

import inspect

import pytest
import torch

import dpl
from dpl.comm.gpu import nccl_library
from support import double
from support.double import libnccl, ordering, runtime
from support.ranks import on_ranks

on_the_double = on_ranks("3-sim")


def raw_communicator():
    nccl = nccl_library.load()
    assert nccl.get_version() == libnccl.VERSION
    unique_id = dpl.broadcast_object(nccl.get_unique_id())
    return nccl, nccl.NcclCommunicator(dpl.size(), unique_id, dpl.rank())


def add_up(nccl, comm, tensor, stream):
    address, codes = tensor.data_ptr(), (nccl.NCCL_FLOAT32, nccl.NCCL_SUM)
    comm.allReduce(address, address, len(tensor), *codes, stream.cuda_stream)


def test_the_runtime_takes_what_torch_cuda_takes():
    for name, function in inspect.getmembers(runtime, inspect.isfunction):
        if name not in ("pinned_like", "relax_capture_mode"):
            real = getattr(torch.cuda, name)
            parameters = list(inspect.signature(function).parameters)
            assert list(inspect.signature(real).parameters)[: len(parameters)] == parameters
    for name in ("record_event", "wait_event", "wait_stream"):
        real, fake = getattr(torch.cuda.Stream, name), getattr(ordering.Stream, name)
        assert (
            inspect.signature(fake).parameters.keys() <= inspect.signature(real).parameters.keys()
        )


@on_the_double
def test_work_is_put_off_until_its_stream_is_waited_for():
    (nccl, comm), side = raw_communicator(), runtime.Stream()
    tensor = torch.ones(2, device=dpl.device())
    side.wait_stream(runtime.current_stream())
    add_up(nccl, comm, tensor, side)
    assert tensor.tolist() == [1, 1]
    assert "race" in double.take_faults()[0]
    runtime.current_stream().wait_stream(side)
    assert tensor.tolist() == [3, 3]
    comm.destroy()


@on_the_double
def test_misuse_is_a_fault():
    (nccl, comm), stream = raw_communicator(), runtime.current_stream()
    tensors = [torch.ones(length, device=dpl.device()) for length in (1, 2)]
    with pytest.raises(nccl.NcclError):
        add_up(nccl, comm, torch.ones(1), stream)
    for tensor in tensors[:: 1 if dpl.rank() else -1]:
        add_up(nccl, comm, tensor, stream)
    comm.destroy()
    with pytest.raises(nccl.NcclError):
        add_up(nccl, comm, tensors[0], stream)
    faults = "\n".join(double.take_faults())
    for words in ("mismatched calls", "not in one live tensor", "still queued", "on a destroyed"):
        assert words in faults


@on_the_double
@pytest.mark.parametrize("aborted", [False, True])
def test_memory_is_in_use_until_an_abort_has_returned(aborted):
    (nccl, comm), side = raw_communicator(), runtime.Stream()
    tensor = torch.ones(2, device=dpl.device())
    side.wait_stream(runtime.current_stream())
    add_up(nccl, comm, tensor, side)
    if aborted:
        comm.abort()
    del tensor
    faults = double.take_faults()
    comm.abort()
    assert ["freed too early" in fault for fault in faults] == ([] if aborted else [True])


@on_the_double
def test_the_device_takes_numbers_but_no_tensors_of_the_cpu():
    values = torch.arange(3, device=dpl.device())
    assert (values % 2 + 1).tolist() == [1, 2, 1]
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([values, values.cpu()])
