"""A CUDA graph may be captured beside dpl, but cannot hold its collectives."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch

import dpl
from dpl.comm import builders, cuda
from dpl.comm.gpu import watchdog
from dpl.comm.world import scheduler_of
from support.double import ordering
from support.oracle import Together, mean_loss, prepared, train
from support.ranks import ON_GPUS, on_ranks


def capturing():
    return cuda.api.graph(cuda.api.CUDAGraph())


def ones():
    return torch.ones(8, device=dpl.device())


@on_ranks("2-sim", "2-gpu")
def test_dpls_threads_go_on_during_a_capture():
    scheduler, tensor = scheduler_of(None), dpl.allreduce(ones())
    with mock.patch.object(ordering, "busy", True):  # so that both threads have events to query
        dpl.allreduce(tensor)
        late = [builders.Allreduce(scheduler, "test", ones(), "sum") for _ in range(2)]
        for operation in late if dpl.rank() == 0 else ():
            scheduler.submit(operation)
        dpl.barrier()
        with capturing() if dpl.rank() == 0 else contextlib.nullcontext():
            tensor.mul_(1)
            time.sleep(3 * watchdog.POLL_SECONDS)
            for operation in late if dpl.rank() else ():
                scheduler.submit(operation)
            while not late[-1].done:
                time.sleep(0.001)
    assert [scheduler.wait(operation)[0].item() for operation in late] == [2, 2]
    assert dpl.allreduce(tensor)[0].item() == 8


@on_ranks(*ON_GPUS)
@pytest.mark.parametrize("call", ["allreduce", "barrier", "submit", "wait", "backward"])
def test_a_captured_collective_is_refused_and_the_job_goes_on(call):
    run, scheduler, tensor = Together({}), scheduler_of(None), ones()
    model, _optimizer = prepared(run)
    batch = run.batch()
    mean_loss(model, batch).backward()  # torch needs one pass outside the capture
    earlier = scheduler.submit(builders.Allreduce(scheduler, "test", ones(), "sum"))
    scheduler.wait(earlier)
    calls = {
        "allreduce": lambda: dpl.allreduce(tensor),
        "barrier": dpl.barrier,
        "submit": lambda: scheduler.submit(builders.Allreduce(scheduler, "test", tensor, "sum")),
        "wait": lambda: scheduler.wait(earlier),
        "backward": lambda: mean_loss(model, batch).backward(),
    }
    with capturing():
        tensor.mul_(1)
        with pytest.raises(dpl.DplError, match=r"test_capture.py:\d+ cannot be captured in a CUDA"):
            calls[call]()
    assert dpl.allreduce(tensor)[0].item() == dpl.size()


@on_ranks("3-sim", "2-gpu")
def test_a_captured_step_is_refused_before_it_checks_for_drift():
    run, tensor = Together({}), ones()
    model, optimizer = prepared(run)
    for _ in range(4):
        with capturing():
            tensor.mul_(1)
            with pytest.raises(dpl.DplError, match=r"step at .*test_capture.py:\d+ cannot be capt"):
                optimizer.step()
        train(run, model, optimizer, 1)
    assert optimizer.state[model[0].bias]["step"] == 4


@on_ranks("2-sim")
def test_the_double_forbids_a_query_on_any_thread():
    def query():
        with pytest.raises(RuntimeError, match="when stream is capturing"):
            event.query()
        refused.set()

    event, refused = cuda.api.current_stream().record_event(), threading.Event()
    with capturing():
        threading.Thread(target=query).start()
        assert refused.wait(10)
