"""The model and the data that the trials train on, under dpl and as one process."""

import torch
from torch import Tensor, nn

import dpl

_ROWS_PER_RANK = 4
_WIDTH = 512  # enough for several buckets


def build_model(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH)).double()


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """With momentum, so that it has a state to save."""
    return torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)


def batches(count: int) -> Tensor:
    """The same on all ranks. `batch[rank]` is a rank's share."""
    shape, generator = (count, dpl.size(), _ROWS_PER_RANK, _WIDTH), torch.Generator().manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def backward(model: nn.Module, rows: Tensor) -> None:
    model.zero_grad()
    model(rows).square().mean().backward()


def train(model: nn.Module, optimizer: torch.optim.Optimizer, rows_of_each_step: Tensor) -> None:
    for rows in rows_of_each_step:
        backward(model, rows)
        optimizer.step()


def weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters())


def weights_of_one_process(whole_batches: Tensor) -> Tensor:
    train(model := build_model(), build_optimizer(model), whole_batches)
    return weights(model)
