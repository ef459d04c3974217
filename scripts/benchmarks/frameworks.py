"""Seconds for a step of Hugging Face's Trainer, Lightning and Accelerate, with and without dpl.

    dpl-run -np 2 frameworks.py Trainer|Lightning|Accelerate|paragraphs|paragraphs-lora

The peer is the stock class on torch's backend: Gloo on CPUs, NCCL on GPUs. It takes turns with dpl
in the same processes. Accelerate has no class of dpl's, and only changes its backend. Each turn
makes the default process group anew, and starts a short training run. The frameworks keep their
defaults, but write no logs or checkpoints. dpl's Trainer notes each step for a failure, as it does
by default. `paragraphs` is Trainer on distilgpt2 and text of uneven length.
"""

import argparse
import copy
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timing
import torch
import torch.distributed as dist
import uneven_lengths
import workloads
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dpl

TIMED_STEPS = {"lenet": 20, "gpt2": 2, "lora": 3, "wide": 2}
WARM_UP = 2  # DDP rebuilds its buckets in the second step
PARAGRAPHS_IN_BATCH = 16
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


def run_trainer(
    model: nn.Module, settings: dict[str, Any], on_dpl: bool, after_step: AfterStep, **given: Any
) -> list[float]:
    """Returns the losses that Trainer has logged."""
    import transformers

    from dpl.frameworks.transformers import Trainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    with tempfile.TemporaryDirectory() as own:
        arguments = transformers.TrainingArguments(
            dpl.broadcast_object(own),
            use_cpu=dpl.device().type == "cpu",
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        kind = partial(Trainer, save_on_failure=True) if on_dpl else transformers.Trainer
        trainer = kind(model, arguments, callbacks=[Clock], **given)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def with_trainer(task: Task, on_dpl: bool, after_step: AfterStep) -> None:
    settings = {
        "per_device_train_batch_size": task.batch_size,
        "max_grad_norm": workloads.MAX_GRAD_NORM,
    }
    given = {"train_dataset": task.samples, "optimizers": (task.optimizer, None)}
    run_trainer(task, settings, on_dpl, after_step, **given)


def with_accelerate(task: Task, _: bool, after_step: AfterStep) -> None:
    import accelerate

    accelerator = accelerate.Accelerator(cpu=dpl.device().type == "cpu")
    loader = DataLoader(task.samples, task.batch_size, shuffle=True)
    model, optimizer, loader = accelerator.prepare(task, task.optimizer, loader)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), workloads.MAX_GRAD_NORM)
        optimizer.step()
        after_step()


def with_lightning(task: Task, on_dpl: bool, after_step: AfterStep) -> None:
    import lightning

    from dpl.frameworks.lightning import DplStrategy

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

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
        strategy=DplStrategy() if on_dpl else "ddp",  # both take the process group that they find
        accelerator=dpl.device().type,
        devices=dpl.local_size(),
        num_nodes=dpl.size() // dpl.local_size(),
        max_epochs=1,
        gradient_clip_val=workloads.MAX_GRAD_NORM,
        barebones=True,
    ).fit(module, DataLoader(task.samples, task.batch_size, shuffle=True))


FRAMEWORKS = {"Trainer": with_trainer, "Lightning": with_lightning, "Accelerate": with_accelerate}


def one_turn(
    train: Callable[[bool, AfterStep], None], steps: int, backend: str, store: dist.Store
) -> float:
    """Seconds per step, of the slowest rank."""
    ends = []

    def after_step() -> None:
        timing.wait_for_device()
        ends.append(time.perf_counter())

    # Under a prefix of its own, or Gloo would read the addresses of an earlier turn.
    own_store = dist.PrefixStore(f"turn {next(_turns)}", store)
    dist.init_process_group(backend, store=own_store, rank=dpl.rank(), world_size=dpl.size())
    train(backend == "dpl", after_step)
    dist.barrier()
    dist.destroy_process_group()
    if len(ends) != WARM_UP + steps:
        raise RuntimeError(f"the run on {backend} did not divide the samples among the ranks")
    seconds = (ends[-1] - ends[WARM_UP - 1]) / steps
    return dpl.allreduce(torch.tensor(seconds, dtype=torch.float64), "max").item()


def on_equal_lengths(framework: str, backends: list[str], rounds: int, store: dist.Store) -> Any:
    result: dict[str, list[dict[str, float]]] = {}
    for name, steps in TIMED_STEPS.items():
        workload, result[name] = workloads.load(name), [{} for _ in range(rounds)]
        for number, backend in enumerate(timing.turns(backends, rounds)):
            train = partial(FRAMEWORKS[framework], Task(workload, WARM_UP + steps))
            result[name][number // 2][backend] = one_turn(train, steps, backend, store)
    return result


def on_paragraphs(lora: bool, backends: list[str], steps: int, store: dist.Store) -> Any:
    import transformers
    from peft import LoraConfig, get_peft_model

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    if not tokenizer.encode("text"):  # as transformers makes it offline, without its files
        raise RuntimeError(f"the tokenizer of {name} is empty; download it first")
    torch.manual_seed(0)
    texts = uneven_lengths.paragraphs(
        lambda text: [*tokenizer.encode(text), tokenizer.eos_token_id], steps * PARAGRAPHS_IN_BATCH
    )
    texts[:0] = [texts[0][:2]] * (WARM_UP * PARAGRAPHS_IN_BATCH)
    given = {
        "train_dataset": [{"input_ids": each.tolist(), "labels": each.tolist()} for each in texts],
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer),
    }
    settings = {
        "per_device_train_batch_size": PARAGRAPHS_IN_BATCH // dpl.size(),
        "train_sampling_strategy": "sequential",  # the texts are drawn at random already
        "logging_steps": 1,
    }
    result: dict[str, dict[str, Any]] = {"seconds": {}, "losses": {}, "tokens": {}}

    def train(backend: str, on_dpl: bool, after_step: AfterStep) -> None:
        torch.manual_seed(0)
        # With dropout the losses could not be compared.
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **dropouts)
        computed = []
        model.transformer.wte.register_forward_pre_hook(lambda _, x: computed.append(x[0].numel()))
        if lora:
            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        result["losses"][backend] = run_trainer(model, settings, on_dpl, after_step, **given)
        result["tokens"][backend] = sum(dpl.allgather_object(sum(computed))) / sum(map(len, texts))

    for backend in backends:
        result["seconds"][backend] = one_turn(partial(train, backend), steps, backend, store)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=[*FRAMEWORKS, "paragraphs", "paragraphs-lora"])
    parser.add_argument("--rounds", type=int, default=6, help="turns of each, on equal lengths")
    parser.add_argument("--steps", type=int, default=6, help="on paragraphs")
    options = parser.parse_args()
    dpl.init()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store, _, _ = next(dist.rendezvous("env://"))
    backends = ["gloo" if dpl.device().type == "cpu" else "nccl", "dpl"]
    if options.kind in FRAMEWORKS:
        timing.publish(on_equal_lengths(options.kind, backends, options.rounds, store))
    else:
        timing.publish(on_paragraphs(options.kind.endswith("lora"), backends, options.steps, store))


if __name__ == "__main__":
    main()
