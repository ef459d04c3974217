"""NCCL works on memory that torch's allocator maps and unmaps page by page."""

import os

import pytest
import torch

import dpl
from support.oracle import assert_trains_as_one, prepared, train, wide_models
from support.ranks import on_ranks

# The usual allocator is the control, and all that the mocks can run.
with_either_allocator = on_ranks("2-gpu", "2-gpu-expandable")


def assert_the_allocator_is_as_asked():
    asked = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()) == asked


@with_either_allocator
@pytest.mark.parametrize("shard", [False, True])
def test_training_while_free_pages_are_given_back(shard):
    def script(run):
        model, optimizer = prepared(run, max_grad_norm=0.1)
        for _ in range(3):
            train(run, model, optimizer, 1)
            optimizer.zero_grad()
            torch.cuda.empty_cache()
        if not run.alone:
            assert_the_allocator_is_as_asked()
        return model

    with wide_models():
        assert_trains_as_one(script, 1e-7, as_shipped=True, shard=shard)


@with_either_allocator
def test_a_transfer_spans_pages_that_were_mapped_again():
    """A large segment's pages have 20 MiB. The same addresses get other pages each time."""
    for mebibytes in (30, 50, 21):
        ramp = torch.arange(mebibytes << 18, dtype=torch.int32, device=dpl.device())
        total = dpl.allreduce(ramp + dpl.rank())
        assert total.equal(2 * ramp + 1)
        assert_the_allocator_is_as_asked()
        del ramp, total
        torch.cuda.empty_cache()
