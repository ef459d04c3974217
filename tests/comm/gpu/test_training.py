"""Whole training runs on GPUs give what one process gives on the CPU."""

import contextlib
import gc
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import dpl
from dpl.comm import cuda
from dpl.comm.events import Mark
from dpl.comm.world import scheduler_of
from dpl.train.gradients import buckets
from dpl.train.replicas import checksums
from support import double, oracle
from support.double import libnccl, ordering, runtime
from support.habits import HABITS, REFUSED_WITH_SHARDS, gradients
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.ranks import ON_GPUS, on_ranks

BEYOND_THE_DOUBLE = ("sparse_embeddings", "sparse_and_dense_gradients_clipped_together")


@on_ranks("2-sim", *ON_GPUS[2:])
@pytest.mark.parametrize("name", HABITS)
def test_habit(name):
    if name in BEYOND_THE_DOUBLE and dpl.device().type == "sim":
        pytest.skip("the simulated device has no sparse tensors")
    assert_trains_as_one(*HABITS[name])
    if name not in REFUSED_WITH_SHARDS:
        assert_trains_as_one(*HABITS[name], shard=True)


@on_ranks("3-sim", "2-gpu")
@pytest.mark.parametrize("compression", ["bf16", "fp16"])
def test_compression(compression):
    def script(run):
        return train(run, *prepared(run, kind=torch.optim.SGD), steps=2)

    assert_trains_as_one(script, 2e-3, compression=compression)


@on_ranks(*ON_GPUS)
def test_a_model_partly_on_the_cpu():
    def script(run):
        model = run.build(mlp)
        model[2].cpu()
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model, max_grad_norm=0.1)
        train(run, lambda x: model[3:](model[2](model[:2](x).cpu()).to(x.device)), optimizer, 3)
        return model, optimizer.grad_norm

    assert_trains_as_one(script)


@on_ranks("3-sim", "2-gpu")
def test_a_change_of_mode_on_one_rank_rebuilds_the_communicators():
    def script(run):
        model, optimizer = prepared(run, reset_on_mode_change=True)
        for _ in range(2):
            train(run, model, optimizer, 2)
            if run.is_first:
                model.eval().train()
        return model

    assert_trains_as_one(script)
    assert dpl.stats()["generation"] == 3


@on_ranks(*ON_GPUS)
@pytest.mark.parametrize("length", [7, 8])
def test_one_bit_of_drift_is_noticed_in_any_element(length):
    values = torch.randn(length + 1).bfloat16().to(dpl.device())[1:]
    (expected,) = checksums.of_each([values])
    assert checksums.of_each([values.clone()]) == [expected]
    for index in range(length):
        (changed := values.cpu()).view(torch.int16)[index] ^= 1
        assert checksums.of_each([changed.to(dpl.device())]) != [expected]


def with_a_layer_on_another_stream(run):
    def forward(x):
        if run.alone:
            return model(x)
        own = cuda.api.current_stream()
        hidden = model[:4](x)
        side.wait_stream(own)
        with cuda.api.stream(side):
            outputs = model[4](hidden)
        own.wait_stream(side)
        hidden.record_stream(side)
        outputs.record_stream(own)
        return outputs

    model, optimizer = prepared(run)
    side = None if run.alone else cuda.api.Stream(run.device)
    with mock.patch.object(buckets, "_GPU_LEAST_BYTES", 1 << 20):  # one bucket for all layers
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            mean_loss(forward, run.batch()).backward()
            optimizer.step()
    return model


@on_ranks("3-sim", "2-gpu")
def test_a_bucket_follows_every_stream_that_wrote_to_it():
    assert_trains_as_one(with_a_layer_on_another_stream)


@on_ranks("3-sim")
def test_the_double_notices_a_bucket_that_does_not():
    with mock.patch.object(buckets.Bucket, "_follow_writers"):
        assert_trains_as_one(with_a_layer_on_another_stream)
    assert any("race" in fault for fault in double.take_faults())


@on_ranks("3-sim")
@pytest.mark.parametrize("kind", ["AdamW", "Lamb"])
def test_buckets_overlap_backward_and_the_host_never_waits(kind):
    def wait_for_the_first_bucket(_):
        deadline = time.monotonic() + 60
        while not libnccl.log:
            assert time.monotonic() < deadline, "no bucket has left during backward"
            time.sleep(0.001)

    run = Together({})
    model = run.build(lambda: nn.Sequential(mlp(6, 6), dpl.SyncBatchNorm(6).double(), mlp()))
    optimizer = getattr(dpl if kind == "Lamb" else torch.optim, kind)(model.parameters())
    with oracle.small_thresholds():
        train(run, model, run.wrap(optimizer, model, max_grad_norm=0.1), 4)
    ordering.host_waits.clear()
    # Steps 5 to 7. Steps 1, 2, 4, 8 and so on read a checksum of the weights.
    dpl.average(mean_loss(train(run, model, optimizer, 2), run.batch()))
    hidden = model[:2](run.batch())
    hidden.register_hook(wait_for_the_first_bucket)
    libnccl.log.clear()
    model[2](hidden).mean().backward()
    assert libnccl.log[0].stream != runtime.current_stream().cuda_stream
    optimizer.step()
    assert ordering.host_waits == []


@on_ranks("3-sim")
def test_training_goes_wrong_without_the_wait_for_a_bucket():
    def script(run):
        model, optimizer = prepared(run)
        for _ in range(2):
            optimizer.zero_grad()
            mean_loss(model, run.batch()).backward()
        return gradients(model)  # at once, since the next transfer would complete the last

    assert_trains_as_one(script)
    with mock.patch.object(Mark, "precede"), pytest.raises(AssertionError, match="not close"):
        assert_trains_as_one(script)
    dpl.shutdown()
    assert any("race" in fault for fault in double.take_faults())


@on_ranks(*ON_GPUS)
@pytest.mark.parametrize("shard", [False, True])
def test_a_checkpoint_restores_the_weights_and_the_state(shard, tmp_path):
    def script(run):
        model, optimizer = prepared(run, shard=shard)
        train(run, model, optimizer, 1)
        if not run.alone:
            dpl.save(tmp_path / "saved", model=model, optimizer=optimizer)
            optimizer.step()
            dpl.load(tmp_path / "saved", model=model, optimizer=optimizer)
        return train(run, model, optimizer, 1)

    assert_trains_as_one(script)


@on_ranks("3-sim", "2-gpu")
def test_finding_the_line_of_backward_keeps_none_of_the_scripts_tensors():
    def backward_beside(tensor):
        mean_loss(model, run.batch()).backward()
        return weakref.ref(tensor)

    run = Together({})
    model, _optimizer = prepared(run)
    gc.disable()
    try:
        assert backward_beside(torch.ones(1))() is None
    finally:
        gc.enable()


@on_ranks(*ON_GPUS)
def test_a_report_gives_the_line_of_backward_although_autograd_has_its_own_thread():
    run = Together({})
    model, optimizer = prepared(run)
    loss = mean_loss(model, run.batch())
    with pytest.raises(dpl.MismatchError, match=r"rank 0: backward\(\) at .*test_training.py:\d"):
        loss.backward() if dpl.rank() == 0 else optimizer.step()


@on_ranks("3-shm", "2-gpu")
def test_a_tensor_among_the_options_stays_the_scripts():
    def script(run):
        model, rate = run.build(mlp), torch.tensor(0.1, device=run.device)
        rate += 0 if run.alone else dpl.rank()
        optimizer = run.wrap(torch.optim.AdamW(model.parameters(), rate, fused=True), model)
        for _ in range(3):
            train(run, model, optimizer, 1)
            rate.mul_(0.5)
        return model

    assert_trains_as_one(script, 1e-6)


@on_ranks("2-gpu")
def test_a_learning_rate_on_the_gpu_that_differs_is_named():
    run = Together({})
    model, rate = run.build(mlp), torch.tensor(0.1, device=run.device)
    optimizer = run.wrap(torch.optim.AdamW(model.parameters(), rate, fused=True), model)
    optimizer.param_groups[0]["lr"] += dpl.rank()
    with pytest.raises(dpl.MismatchError, match="option 'lr' of parameter group 0 differs"):
        train(run, model, optimizer, 1)


@on_ranks("2-gpu")
def test_a_weight_that_is_set_on_a_prefetching_stream_leaves_accumulation_where_it_was():
    def script(run):
        model, optimizer = prepared(run)
        side = None if run.alone else torch.cuda.Stream()
        with run.no_sync(optimizer), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*AccumulateGrad")
            for rows in 5, 7, 5:
                with torch.cuda.stream(side):
                    x = run.batch(rows)
                if side:
                    torch.cuda.current_stream().wait_stream(side)
                    x.record_stream(torch.cuda.current_stream())
                mean_loss(model, x).backward()
        optimizer.step()
        return model

    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        assert_trains_as_one(script)
    finally:
        torch.set_warn_always(warned_always)


@on_ranks("3-sim")
def test_a_shadowed_pass_follows_the_scripts_stream_whichever_thread_runs_it():
    def script(run):
        model, optimizer = prepared(run)
        if run.alone:
            return train(run, model, optimizer, 3, rows=[0, 4, 5])
        with rounds_on_another_thread(scheduler_of(None)):
            for _ in range(3):
                optimizer.zero_grad(set_to_none=False)
                if len(x := run.batch([0, 4, 5])):
                    mean_loss(model, x).backward()
                dpl.barrier()  # which orders nothing on the GPU
                optimizer.step()
        return model

    assert_trains_as_one(script)


def rounds_on_another_thread(scheduler):
    """The progress thread goes on with a round that it has begun before the script waits."""

    def run_next(original=scheduler.rounds.run_next):
        with ThreadPoolExecutor(1, "dpl-progress", scheduler.prepare_thread) as thread:
            thread.submit(original).result()

    def drive_directly(operation):
        return False

    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.object(scheduler.rounds, "run_next", run_next))
    patches.enter_context(mock.patch.object(scheduler._queue, "drive_directly", drive_directly))
    return patches
