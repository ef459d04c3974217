"""Whole training runs on GPUs give what one process gives on the CPU."""

import contextlib
import time
from unittest import mock

import pytest
import torch
from torch import nn

import dpl
import dpl.compat.horovod.torch as hvd
import oracle
from dpl.comm.streams import Mark
from dpl.comm.world import lane_of
from dpl.train.buckets import Bucket
from gpu import double
from gpu.double import libnccl, ordering, runtime
from habits import HABITS
from oracle import mean_loss, mlp, prepared, train
from ranks import ON_GPUS, on_ranks

# Those that take another way through the buckets or the backend.
HABITS_ON_GPUS = [
    "plain_loop_with_clipping",
    "gradients_are_whole_after_backward_and_can_be_kept",
    "accumulation_under_no_sync_with_changing_weights",
    "parameters_that_some_ranks_or_none_use",
    "several_dtypes",
    "channels_last",
    "retained_graph_and_chosen_inputs",
    "ranks_that_run_out_of_data",
]


class OnGpu(oracle.Together):
    def build(self, make):
        built = super().build(make)
        if isinstance(built, nn.Parameter):
            return nn.Parameter(built.detach().to(dpl.device()))
        return built.to(dpl.device())

    def whole(self, *shape, **options):
        return super().whole(*shape, **options).to(dpl.device(), non_blocking=True)


def assert_trains_as_one(script, tolerance=1e-9, **options):
    listed = oracle._tensors
    with mock.patch.multiple(
        oracle,
        Together=OnGpu,
        _tensors=lambda results: [t if t is None else t.cpu() for t in listed(results)],
    ):
        return oracle.assert_trains_as_one(script, tolerance, **options)


@on_ranks("3-sim", "2-gpu")
@pytest.mark.parametrize("name", HABITS_ON_GPUS)
def test_habit(name):
    assert_trains_as_one(*HABITS[name])


@on_ranks("3-staged")
def test_without_nccl():
    assert_trains_as_one(*HABITS["plain_loop_with_clipping"])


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


@on_ranks("3-sim")
@pytest.mark.parametrize("guarded", [True, False])
def test_a_bucket_follows_every_stream_that_wrote_to_it(guarded):
    """Calls the bucket as hooks do, since autograd knows nothing of the double's streams."""
    parameters = [nn.Parameter(torch.zeros(2, device=dpl.device())) for _ in range(2)]
    bucket, lane = Bucket("test", [0, 1], parameters, [True, True]), lane_of(None)
    for parameter, stream in zip(
        parameters, [runtime.Stream(), runtime.current_stream()], strict=True
    ):
        with runtime.stream(stream):
            parameter.grad = torch.ones_like(parameter)
            bucket.receive(parameter)
    with contextlib.nullcontext() if guarded else mock.patch.object(Bucket, "_follow_writers"):
        bucket.launch(lane, 1.0, None)
    bucket.deliver(lane)
    assert [parameter.grad.tolist() for parameter in parameters] == [[3, 3]] * 2
    assert bool(double.take_faults()) != guarded


@on_ranks("3-sim")
@pytest.mark.parametrize("kind", ["AdamW", "Lamb"])
def test_buckets_overlap_backward_and_the_host_never_waits(kind):
    def wait_for_the_first_bucket(_):
        while not libnccl.log:
            time.sleep(0.001)

    run = OnGpu({})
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
    with mock.patch.object(Mark, "precede"), pytest.raises(AssertionError, match="not close"):
        assert_trains_as_one(*HABITS["gradients_are_whole_after_backward_and_can_be_kept"])
    dpl.shutdown()
    assert any("race" in fault for fault in double.take_faults())


@on_ranks(*ON_GPUS)
def test_sharding():
    assert_trains_as_one(*HABITS["plain_loop_with_clipping"], shard=True)


@on_ranks("3-sim", "2-gpu")
def test_a_checkpoint_restores_the_weights_and_the_state(tmp_path):
    def script(run):
        model, optimizer = prepared(run)
        train(run, model, optimizer, 1)
        if not run.alone:
            dpl.save(tmp_path / "saved", model=model, optimizer=optimizer)
            optimizer.step()
            dpl.load(tmp_path / "saved", model=model, optimizer=optimizer)
        return train(run, model, optimizer, 1)

    assert_trains_as_one(script)


@on_ranks("3-sim", "2-gpu")
def test_a_script_for_horovod():
    def script(run):
        model = run.build(mlp)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if not run.alone:
            hvd.broadcast_parameters(model.state_dict(), 0)
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        return train(run, model, optimizer, 3, rows=6)

    hvd.init()
    try:
        assert_trains_as_one(script)
    finally:
        hvd.shutdown()
