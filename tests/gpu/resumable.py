"""A small training run on GPUs that a Checkpointer can interrupt, and its twin in one process.

As a program, it resumes from the folder that it is given, and loses rank 1 in its first attempt.
"""

import os
import signal
import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import dpl

STEPS, FATAL_STEP = 6, 3


class Training:
    """`layout` is "alone", on the CPU and without dpl, or "plain", "sharded" or "fsdp"."""

    def __init__(self, layout, mesh=None, seed=0, dropout=0.0):
        self._is_alone = layout == "alone"
        torch.manual_seed(seed)
        norm = nn.BatchNorm1d if self._is_alone else dpl.SyncBatchNorm
        layers = nn.Linear(6, 9, bias=False), norm(9), nn.Tanh(), nn.Dropout(dropout)
        self.model = nn.Sequential(*layers, nn.Linear(9, 3)).double()
        if layout == "fsdp":
            fully_shard(self.model[0], mesh=mesh)
            fully_shard(self.model, mesh=mesh)
        elif not self._is_alone:
            self.model.to(dpl.device())
            torch.cuda.manual_seed(seed + dpl.rank())
        # The fused update keeps even its count of steps on the GPU.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05, fused=not self._is_alone)
        if not self._is_alone:
            dpl.DistributedOptimizer(self.optimizer, self.model, shard=layout == "sharded")
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 4], 0.5)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def train(self, begin, end):
        for step in range(begin, end):
            x = torch.randn(11, 6, generator=torch.Generator().manual_seed(step)).double()
            if not self._is_alone:
                x = x.tensor_split(dpl.size())[dpl.rank()].to(dpl.device())
                dpl.set_weight(len(x))
            self.optimizer.zero_grad()
            (self.model(x) - x[:, :1].sin()).square().mean().backward()
            self.optimizer.step()
            self.schedule.step()
        return self

    def weights(self):
        state = self.model.state_dict().items()
        return {name: (t.full_tensor() if isinstance(t, DTensor) else t).cpu() for name, t in state}

    def assert_as_one_process(self):
        expected = Training("alone").train(0, STEPS).weights()
        torch.testing.assert_close(self.weights(), expected, rtol=1e-7, atol=1e-7)


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def main(folder):
    dpl.init("nccl")
    attempt = int(os.environ["DPL_RESTART_COUNT"])
    training = Training("plain", seed=attempt)
    run = dpl.Checkpointer(folder, **training.parts)
    first = run.load().get("step", 0)
    if dpl.rank() == 0:
        print(f"resumed at {first} on {dpl.device().type}", flush=True)
    for step in range(first, STEPS):
        if step == FATAL_STEP and attempt == 0:
            torch.cuda.synchronize()
            dpl.barrier()  # so that the fault cuts no rank's last step short
            if dpl.rank() == 1:
                # In mid-backward, when the survivor's buffers have moved on from the last step.
                training.model[0].weight.register_hook(die)
        training.train(step, step + 1)
        run.save_on_failure(step=step + 1)
    training.assert_as_one_process()
    if dpl.rank() == 0:
        print("trained as one process")


if __name__ == "__main__":
    main(sys.argv[1])
