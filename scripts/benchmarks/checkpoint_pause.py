"""Times the saving and loading of a model and its optimizer, and how long training stands still.

Usage: checkpoint_pause.py WORKLOAD SYSTEM. A number as the workload gives that many small
parameters. All systems write the same state to one disk, and sync it. Each save follows a step, and
ends before the next one begins. The system `save_on_failure` gives that call's time beside the
step's, and `adapter` the size of a LoRA checkpoint.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timing
import torch
import torch.distributed.checkpoint as dcp
import workloads
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import dpl

STEPS = 9
Begin = Callable[[], Callable[[], object]]  # begins a save, and returns what waits for its end


def seconds_of(work: Callable[[], Any]) -> tuple[float, Any]:
    timing.wait_for_device()
    start = time.perf_counter()
    result = work()
    timing.wait_for_device()
    return time.perf_counter() - start, result


def slowest(seconds: list[float]) -> list[float]:
    return dpl.allreduce(torch.tensor(seconds, dtype=torch.float64), "max").tolist()


def many_small(count: int) -> workloads.Workload:
    """Side by side in one module, as the experts of a mixture are."""

    class Sum(nn.ModuleList):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.stack([layer(x) for layer in self]).sum(0)

    torch.manual_seed(0)
    model = Sum(nn.Linear(8, 8) for _ in range(count // 2))
    return workloads.Workload(model, torch.randn(4, 8), torch.arange(4), torch.optim.AdamW, {})


def store(system: str, folder: Path, parts: dict[str, Any]) -> tuple[Begin, Callable[[], object]]:
    """Returns what begins a save, and what loads."""
    if system == "dpl.save":
        path = folder / "run.pt"
        return lambda: dpl.save(path, **parts) or (lambda: None), partial(dpl.load, path, **parts)
    if system == "Checkpointer":
        run = dpl.Checkpointer(folder, keep=1, **parts)
        return lambda: run.save() or run.wait, run.load
    timing.start_torch_distributed()
    group = torch.distributed.new_group(backend="gloo")
    # A Checkpointer keeps its buffers between saves. So does a stager of torch's that is kept.
    on_gpu = dpl.device().type == "cuda"
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=on_gpu,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=on_gpu,
        )
    )
    options = {"async_save": {}, "async_save-stager": {"async_stager": stager}}[system]

    def begin() -> Callable[[], object]:
        state = {name: each.state_dict() for name, each in parts.items()}
        return dcp.async_save(state, checkpoint_id=folder, process_group=group, **options).result

    def load() -> None:
        """Into the objects' own tensors. A script would also have to call load_state_dict."""
        state = {name: each.state_dict() for name, each in parts.items()}
        dcp.load(state, checkpoint_id=folder, process_group=group)

    return begin, load


def times(
    step: Callable[[], None], begin: Begin, load: Callable[[], object], saves: int
) -> dict[str, float]:
    paused, whole = [], []
    for _ in range(saves):
        step()
        dpl.barrier()
        seconds, wait = seconds_of(begin)
        paused.append(seconds)
        whole.append(seconds + seconds_of(wait)[0])
    loads = [dpl.barrier() or seconds_of(load)[0] for _ in range(saves - 1)]
    first, *later = slowest(paused)
    medians = map(statistics.median, (later, slowest(whole[1:]), slowest(loads)))
    return {"first": first, **dict(zip(("pause", "whole", "load"), medians, strict=True))}


def notes(step: Callable[[], None], run: dpl.Checkpointer) -> dict[str, float]:
    pairs = [
        (seconds_of(step)[0], seconds_of(lambda: run.save_on_failure(step=1))[0])
        for _ in range(STEPS)
    ]
    steps, calls = (statistics.median(slowest(list(each))) for each in zip(*pairs, strict=True))
    return {"step": steps, "call": calls}


def main(name: str, system: str, folder: Path) -> dict[str, float]:
    workload = many_small(int(name)) if name.isdigit() else workloads.load(name)
    model = workload.model.to(dpl.device())
    if system == "adapter":
        from peft import LoraConfig, get_peft_model

        model.model = get_peft_model(model.model, LoraConfig(r=4, fan_in_fan_out=True))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = dpl.DistributedOptimizer(workload.optimizer(trained, fused=True), model)
    loss = workload.loss_on(dpl.rank(), dpl.size(), dpl.device())
    parts = {"model": model, "optimizer": optimizer}

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    if system == "save_on_failure":
        parts["loader"] = dpl.DataLoader(range(8), 4)
        parts["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return notes(step, dpl.Checkpointer(folder, **parts))
    if system != "adapter":
        return times(step, *store(system, folder, parts), saves=2 if name.isdigit() else 4)
    run = dpl.Checkpointer(folder, skip_frozen=True, **parts)
    step()
    run.save()
    run.wait()
    size = sum(path.stat().st_size for path in folder.glob("*/*"))
    return {"adapter": sum(parameter.nbytes for parameter in trained), "checkpoint": size}


if __name__ == "__main__":
    dpl.init()
    with tempfile.TemporaryDirectory() as own:
        result = main(*sys.argv[1:], Path(dpl.broadcast_object(own)))
        dpl.barrier()
    timing.publish(result)
