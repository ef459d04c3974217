"""Times how long training stands still for a checkpoint of a model and its optimizer.

Usage: checkpoint_pause.py WORKLOAD SYSTEM. All systems write the same state to one disk, and sync
it. Each save follows a step, and ends before the next one begins. The system `save_on_failure`
gives that call's time beside the step's, and `adapter` the size of a LoRA checkpoint.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
import torch.distributed.checkpoint as dcp
import workloads
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import dpl

SAVES = 4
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


def saver(system: str, folder: Path, parts: dict[str, Any]) -> Begin:
    if system == "dpl.save":
        return lambda: dpl.save(folder / "run.pt", **parts) or (lambda: None)
    if system == "Checkpointer":
        run = dpl.Checkpointer(folder, keep=1, **parts)
        return lambda: run.save() or run.wait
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

    return begin


def pauses(step: Callable[[], None], begin: Begin) -> dict[str, float]:
    paused, whole = [], []
    for _ in range(SAVES):
        step()
        dpl.barrier()
        seconds, wait = seconds_of(begin)
        paused.append(seconds)
        whole.append(seconds + seconds_of(wait)[0])
    (first, *later), whole = slowest(paused), slowest(whole)
    return {"first": first, "pause": statistics.median(later), "whole": statistics.median(whole)}


def notes(step: Callable[[], None], run: dpl.Checkpointer) -> dict[str, float]:
    times = [
        (seconds_of(step)[0], seconds_of(lambda: run.save_on_failure(step=1))[0])
        for _ in range(STEPS)
    ]
    steps, calls = (statistics.median(slowest(list(each))) for each in zip(*times, strict=True))
    return {"step": steps, "call": calls}


def main(name: str, system: str, folder: Path) -> dict[str, float]:
    workload = workloads.load(name)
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
        return pauses(step, saver(system, folder, parts))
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
