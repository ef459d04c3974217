"""A small training run that a Checkpointer can interrupt, and the same run in one plain process."""

import contextlib
import os
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import dpl
from support import sharded
from support.oracle import small_thresholds

ROWS = 10
STORES = "file", "folder"


class Net(nn.Module):
    """Has weights that are tied, and frozen, and a buffer that counts."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.empty(5, 2, 3, 3))
        self.first, self.second, self.fixed = (nn.Linear(5, 5) for _ in range(3))
        self.second.weight = self.first.weight
        self.fixed.requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        hidden = (x[:, None] * self.kernel).mean((2, 3, 4)).tanh()
        return self.fixed(self.second(self.first(hidden).tanh())) / self.calls.sqrt()


def batch(step):
    # Not random, so that a stored checkpoint goes on alike under any release of torch.
    return (torch.arange(ROWS * 18.0, dtype=torch.float64) * (step + 1.3)).sin().view(ROWS, 2, 3, 3)


def _net(seed):
    model = Net().double()
    for number, parameter in enumerate(model.parameters()):
        values = torch.arange(parameter.numel(), dtype=torch.float64) * 1.7 + number
        offset = seed if parameter.requires_grad else 0
        parameter.data.copy_((values + offset).cos().view(parameter.shape) / 2)
    return model


class Training:
    """`layout` is "alone", without dpl, or "plain", "sharded", "fsdp" or "hsdp"."""

    def __init__(self, layout, seed=0, kind=torch.optim.AdamW):
        self.layout, self.model = layout, _net(seed)
        if layout in ("fsdp", "hsdp"):
            shape = (2, dpl.size() // 2) if layout == "hsdp" else (dpl.size(),)
            sharded.fully_shard(self.model, mesh=sharded.mesh_of(*shape))
        elif layout != "alone":
            self.model.to(dpl.device())
            self.model.second.weight = self.model.first.weight  # moving to the double unties them
        if layout == "sharded":
            self.model.to(memory_format=torch.channels_last)
        weights, biases = (
            [p for p in self.model.parameters() if (p.ndim > 1) == w] for w in (1, 0)
        )
        self.optimizer = kind([{"params": weights}, {"params": biases, "lr": 0.02}], lr=0.05)
        if layout != "alone":
            dpl.DistributedOptimizer(self.optimizer, self.model, shard=layout == "sharded")
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 4], 0.5)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.scheduler}

    def backward(self, step):
        x = batch(step)
        if self.layout != "alone":
            x = x.tensor_split(dpl.size())[dpl.rank()].to(dpl.device())
            dpl.set_weight(len(x))
        self.optimizer.zero_grad()
        (self.model(x) - x[:, 0, 0, :1]).square().mean().backward()

    def train(self, begin, end):
        for step in range(begin, end):
            self.backward(step)
            self.optimizer.step()
            self.scheduler.step()
        return self

    def weights(self):
        state = self.model.state_dict().items()
        return {
            k: (t.full_tensor() if isinstance(t, DTensor) else t).cpu().clone() for k, t in state
        }

    def assert_as_one_process(self, steps, kind=torch.optim.AdamW):
        expected = Training("alone", kind=kind).train(0, steps).weights()
        torch.testing.assert_close(self.weights(), expected, rtol=1e-9, atol=1e-9)


@contextlib.contextmanager
def any_layout():
    with sharded.process_group(), small_thresholds():
        yield


def save_and_load(store, folder, saved, loaded, **values):
    """Takes the state of some objects through a store into others. Returns the plain values."""
    if store == "file":
        dpl.save(folder / "run.pt", **saved, **values)
        return dpl.load(folder / "run.pt", **loaded)
    run = dpl.Checkpointer(folder / "run", keep=1, **saved)
    run.save(**values)
    run.wait()
    return dpl.Checkpointer(folder / "run", **loaded).load()


class Keeper:
    """Adopts the state that it loads."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def names_in(folder):
    """Collective, so that no rank changes the folder while another one looks."""
    dpl.barrier()
    names = sorted(os.listdir(folder))
    dpl.barrier()
    return names


def checkpoints(*numbers):
    return [f"checkpoint_{number:06}" for number in numbers]


def bytes_in(folder, pattern="*"):
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.is_file())
