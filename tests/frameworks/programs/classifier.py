"""The model and the data that Accelerate and Lightning train."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH, ACCUMULATED, STEPS_PER_EPOCH, MAX_NORM = 8, 2, 3, 0.5
SAMPLES = BATCH * ACCUMULATED * STEPS_PER_EPOCH
CLASSES = 3


def network():
    """Large enough that its gradients outweigh all else that the ranks send."""
    return nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, CLASSES))


def optimizer(parameters):
    """SGD, since Adam would hide gradients of the wrong scale."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def samples(count):
    x = torch.randn(count, 32, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x[:, :CLASSES].argmax(1))
