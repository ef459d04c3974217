"""Batch norm on GPUs has the statistics of the whole batch, or of the first rank's share."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import dpl
from gpu.late_streams import with_late_streams
from gpu.torch_groups import process_group
from support.oracle import Together, assert_trains_as_one
from support.ranks import on_ranks

CONVERSIONS = {
    "dpl": dpl.convert_sync_batchnorm,
    "torch": nn.SyncBatchNorm.convert_sync_batchnorm,
    "plain": lambda model: model,
}
IMAGE = 2, 3, 3


def network():
    return nn.Sequential(
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(12, 4),
        nn.BatchNorm1d(4, momentum=None),
        nn.Linear(4, 1),
    ).double()


def step(model, optimizer, images):
    optimizer.zero_grad()
    model(images).sin().mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("layer", "beside"), [("plain", None), ("torch", None), ("torch", "dpl"), ("torch", "nccl")]
)
@on_ranks("2-gpu")
@with_late_streams
def test_synchronized_layers_train_as_one(layer, beside):
    def script(run):
        model = run.build(network)
        if not run.alone:
            model = CONVERSIONS[layer](model)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.2), model)
        for counts in (3, 3), (5, 1), (0, 4):
            step(model, optimizer, run.batch(counts, *IMAGE))
        channels_last = run.batch((2, 3), *IMAGE).to(memory_format=torch.channels_last)
        step(model, optimizer, channels_last)
        return model, model.eval()(run.whole(2, *IMAGE))

    with process_group(beside) if beside else contextlib.nullcontext():
        assert_trains_as_one(script)


@on_ranks("2-gpu")
@with_late_streams
def test_torchs_own_layer_under_ddp_on_the_dpl_backend():
    """No optimizer is wrapped, so this is torch's code and kernels on dpl's collectives."""
    plain = network()
    with process_group("dpl"):
        synced = CONVERSIONS["torch"](copy.deepcopy(plain)).to(dpl.device())
        models = plain, DistributedDataParallel(synced)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.2) for model in models]
        for images in torch.randn(3, 4 * dpl.size(), *IMAGE, dtype=torch.float64):
            step(plain, optimizers[0], images)
            step(models[1], optimizers[1], images.chunk(dpl.size())[dpl.rank()].to(dpl.device()))
    assert_close(synced.state_dict(), plain.state_dict(), check_device=False)


@pytest.mark.parametrize("layer", ["dpl", "plain"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@on_ranks("2-gpu")
def test_half_precision_inputs(layer, dtype):
    images = (300 * torch.randn(8, 3, 50)).to(dtype)  # their variance overflows float16
    upstream = (300 * torch.randn(8, 3, 50)).to(dtype)
    plain, exact = nn.BatchNorm1d(3).double(), images.double().requires_grad_()
    expected = plain(exact)
    expected.backward(upstream.double())

    synced = CONVERSIONS[layer](nn.BatchNorm1d(3)).to(dpl.device())
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(synced.parameters()), synced)
    own = images.chunk(2)[dpl.rank()].to(dpl.device()).requires_grad_()
    output = synced(own)
    output.backward(upstream.chunk(2)[dpl.rank()].to(dpl.device()))
    optimizer.step()

    close = dict.fromkeys(("rtol", "atol"), 2 * torch.finfo(dtype).eps)
    assert_close(dpl.allgather(output.detach()).cpu(), expected.to(dtype), **close)
    assert_close(dpl.allgather(own.grad).cpu(), exact.grad.to(dtype), **close)
    assert_close(synced.running_var.cpu(), plain.running_var.float(), rtol=1e-4, atol=0)


@on_ranks("2-gpu")
@with_late_streams
def test_local_layers_keep_the_statistics_of_the_first_rank_with_data():
    run, plain = Together({}), network()
    model = copy.deepcopy(plain).to(dpl.device())
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.2), model, batch_norm="local")
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.2)
    for counts in (3, 5), (0, 4), (4, 2):
        images = run.whole(sum(counts), *IMAGE)
        own = run.take(images, counts)
        step(model, optimizer, own if len(own) else images)

        # One process takes the shares in turn, and lets only the first change the statistics.
        first, *others = [share for share in images.cpu().split(counts) if len(share)]
        losses = [plain(first).sin().sum()]
        for share in others:
            discarded = {name: buffer.clone() for name, buffer in plain.named_buffers()}
            losses.append(torch.func.functional_call(plain, discarded, share).sin().sum())
        plain_optimizer.zero_grad()
        (sum(losses) / len(images)).backward()
        plain_optimizer.step()
        assert_close(model.state_dict(), plain.state_dict(), check_device=False)
