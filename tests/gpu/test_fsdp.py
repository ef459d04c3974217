"""A model under fully_shard on GPUs gives the weights of the plain model in one CPU process."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpl
from gpu.late_streams import with_late_streams
from gpu.torch_groups import process_group
from support import text
from support.oracle import Alone, mean_loss, mlp, prepared, train
from support.ranks import on_ranks
from support.sharded import SGD, Sharded, clipped, lamb, shard_layers, whole

BACKENDS = pytest.mark.parametrize("backend", ["dpl", "nccl"])


def uneven(run):
    model, optimizer = prepared(run, kind=SGD)
    for rows in ([5, 1], [3, 3], [0, 4]):
        train(run, model, optimizer, steps=1, rows=rows)
    return model


def recomputed(run):
    def loss(model, x):
        return mean_loss(partial(checkpoint, model, use_reentrant=False), x)

    return train(run, *prepared(run, kind=SGD), loss=loss)


def microbatches(run):
    """The last batch has one sample, so a rank has only filler."""
    model, optimizer = prepared(run, text.language_model, SGD, max_grad_norm=0.1)
    return text.fit(model, optimizer, text.microbatches(run, text.sentences(15)))


def assert_trains_as_one(script, mesh, tolerance=1e-9, **options):
    expected = whole(script(Alone(dpl.size())))
    actual = whole(script(Sharded(partial(shard_layers, mesh=mesh, **options))))
    assert {each.device for each in actual} == {dpl.device()}
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


@BACKENDS
@on_ranks("2-gpu")
@with_late_streams
def test_trains_as_one(backend):
    with process_group(backend) as mesh:
        for script in uneven, clipped, lamb, recomputed, microbatches:
            assert_trains_as_one(script, mesh)


@BACKENDS
@on_ranks("2-gpu")
def test_bfloat16_with_float32_master_weights(backend):
    def script(run):
        model, optimizer = prepared(run, partial(mlp, dtype=torch.float32), SGD)
        train(run, model, optimizer, steps=1, rows=[9, 1], dtype=torch.float32)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        return [parameter.grad for parameter in model.parameters()]

    with process_group(backend) as mesh:
        for reduce_dtype in torch.float32, torch.bfloat16:
            policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
            assert_trains_as_one(script, mesh, 0.02, mp_policy=policy)


@BACKENDS
@on_ranks("2-gpu")
@with_late_streams
def test_shards_that_are_offloaded_to_the_cpu(backend):
    def script(run):
        model, norm = clipped(run)
        assert all(parameter.is_cpu for parameter in model.parameters())
        return [each.detach().to(run.device) for each in (*model.parameters(), norm)]

    with process_group(backend) as mesh:
        assert_trains_as_one(script, mesh, offload_policy=CPUOffloadPolicy())
