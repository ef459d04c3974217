"""Kernels round by a tensor's alignment, so a gradient must lie alike on all ranks.

CUDA's norm does so, and so do MKL's products, which optimizers such as Shampoo take of gradients.
"""

import torch
from torch import nn

import dpl
from support.oracle import Together, assert_trains_as_one, mean_loss, mlp, prepared, train
from support.ranks import on_ranks


class JoinedBiases(nn.Module):
    """autograd hands over the gradient of `second` as a slice of a larger tensor."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Parameter(torch.randn(n, dtype=torch.float64)) for n in (1, 5)
        )
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x * torch.cat([self.first, self.second]))


def offsets(model):
    border = 256 if dpl.device().type == "cuda" else 64
    return [parameter.grad.data_ptr() % border for parameter in model.parameters()]


@on_ranks("2-mpi", "3-sim", "2-gpu")
def test_each_gradient_is_aligned_whether_or_not_it_lies_in_a_bucket():
    run = Together({})
    model, optimizer = prepared(run, JoinedBiases)
    for passes in 1, 1, 1, 2:
        optimizer.zero_grad()
        for number in reversed(range(passes)):
            with optimizer.no_sync() if number else torch.enable_grad():
                mean_loss(model, run.batch()).backward()
        optimizer.step()
        assert offsets(model) == [0] * 8
    train(run, model, optimizer, 1)
    assert any(p.grad.storage_offset() for p in model.parameters()), "no bucket was used"


@on_ranks("3-shm")
def test_a_slice_is_aligned_if_another_rank_has_not_used_its_parameter():
    run = Together({})
    model, _ = prepared(run, JoinedBiases)
    mean_loss(model if dpl.rank() else model.layers, run.batch()).backward()
    assert offsets(model) == [0] * 8


@on_ranks("3-shm", "2-mpi", "3-sim", "2-gpu")
def test_views_of_the_scripts_buffer_stay_there_though_one_rank_never_adds_to_them():
    def script(run):
        model, optimizer = prepared(run, JoinedBiases, torch.optim.SGD)
        sizes = [parameter.numel() for parameter in model.parameters()]
        flat = torch.zeros(sum(sizes), dtype=torch.float64, device=run.device)
        for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter).data  # with a version of its own
        for _ in range(3):
            flat.zero_()
            x = run.batch([2, 2, 2])
            if run.alone:
                x = torch.cat([x[:2], x[2:] * torch.cat([model.first, model.second])])
            (model.layers if run.is_first else model)(x).square().mean().backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)
