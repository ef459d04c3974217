"""Seconds for a step of the Hugging Face Trainer, of Accelerate and of Lightning, on two backends.

    dpl-run -np 2 frameworks.py

The backends are dpl and torch's own: Gloo on CPUs, NCCL on GPUs. They take turns in the same
processes. The frameworks use the default process group, so each turn makes that anew and starts
a short training run. The frameworks keep their defaults, but write no logs or checkpoints.
"""

import argparse
import copy
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import accelerate
import lightning
import timing
import torch
import torch.distributed as dist
import transformers
import workloads
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dpl

TIMED_STEPS = {"lenet": 20, "gpt2": 4, "lora": 4}
WARM_UP = 2  # DDP rebuilds its buckets in the second step
AfterStep = Callable[[], None]
_turns = itertools.count()


class Task(nn.Module):
    """A fresh copy of a workload, whose dataset repeats its batch."""

    def __init__(self, workload: workloads.Workload, steps: int) -> None:
        super().__init__()
        self.model = copy.deepcopy(workload.model).to(dpl.device())
        self.optimizer = workload.optimizer(p for p in self.parameters() if p.requires_grad)
        pairs = zip(workload.inputs, workload.targets, strict=True)
        self.samples = [{"inputs": x, "labels": y} for x, y in pairs] * steps
        self.batch_size = len(workload.inputs) // dpl.size()

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.model(inputs).flatten(end_dim=-2)
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


def with_trainer(task: Task, after_step: AfterStep) -> None:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=dpl.device().type == "cpu",
            per_device_train_batch_size=task.batch_size,
            num_train_epochs=1,
            max_grad_norm=workloads.MAX_GRAD_NORM,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            task,
            arguments,
            train_dataset=task.samples,
            optimizers=(task.optimizer, None),
            callbacks=[Clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def with_accelerate(task: Task, after_step: AfterStep) -> None:
    accelerator = accelerate.Accelerator(cpu=dpl.device().type == "cpu")
    loader = DataLoader(task.samples, task.batch_size, shuffle=True)
    model, optimizer, loader = accelerator.prepare(task, task.optimizer, loader)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), workloads.MAX_GRAD_NORM)
        optimizer.step()
        after_step()


def with_lightning(task: Task, after_step: AfterStep) -> None:
    class Module(lightning.LightningModule):
        def training_step(self, batch: dict[str, Tensor]) -> Any:
            return self.task(**batch)

        def on_train_batch_end(self, *_: Any) -> None:
            after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return task.optimizer

    module = Module()
    module.task = task
    lightning.Trainer(
        strategy="ddp",  # which takes the process group that it finds
        accelerator=dpl.device().type,
        devices=dpl.local_size(),
        num_nodes=dpl.size() // dpl.local_size(),
        max_epochs=1,
        gradient_clip_val=workloads.MAX_GRAD_NORM,
        barebones=True,
    ).fit(module, DataLoader(task.samples, task.batch_size, shuffle=True))


FRAMEWORKS = {"Trainer": with_trainer, "Accelerate": with_accelerate, "Lightning": with_lightning}


def one_turn(
    train: Callable[[Task, AfterStep], None], task: Task, backend: str, store: dist.Store
) -> float:
    """Seconds per step, of the slowest rank."""
    ends = []

    def after_step() -> None:
        timing.wait_for_device()
        ends.append(time.perf_counter())

    # Under a prefix of its own, or Gloo would read the addresses of an earlier turn.
    own_store = dist.PrefixStore(f"turn {next(_turns)}", store)
    dist.init_process_group(backend, store=own_store, rank=dpl.rank(), world_size=dpl.size())
    train(task, after_step)
    dist.barrier()
    dist.destroy_process_group()
    if len(ends) * task.batch_size * dpl.size() != len(task.samples):
        raise RuntimeError(f"{train.__name__} did not divide the samples among the ranks")
    seconds = (ends[-1] - ends[WARM_UP - 1]) / (len(ends) - WARM_UP)
    return dpl.allreduce(torch.tensor(seconds, dtype=torch.float64), "max").item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    dpl.init()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, _, _ = next(dist.rendezvous("env://"))
    backends = ["gloo" if dpl.device().type == "cpu" else "nccl", "dpl"]
    result: dict[str, dict[str, list[dict[str, float]]]] = {name: {} for name in FRAMEWORKS}
    for name, steps in TIMED_STEPS.items():
        workload = workloads.load(name)
        for framework, train in FRAMEWORKS.items():
            result[framework][name] = [
                {
                    backend: one_turn(train, Task(workload, WARM_UP + steps), backend, store)
                    for backend in (reversed(backends) if number % 2 else backends)
                }
                for number in range(rounds)
            ]
    timing.publish(result)


if __name__ == "__main__":
    main()
