"""dpl.load's peak memory over that of training, and the time for 1,024 ranks' generators.

python load_memory.py peaks plain|shard|fsdp|pipeline|frozen [RANKS] [dpl-run's options]
python load_memory.py generators
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import timing
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import dpl
from dpl.comm import heap
from dpl.train.checkpoint.file_store import fetch
from dpl.train.transfer.transfers import Transfers

LAYERS, WIDTH = 24, 1024
MANY_RANKS = 1024


def build(mode: str, width: int) -> tuple[dict[str, Any], Callable[[], None]]:
    """Two rows and a fused optimizer, so that training needs little beyond what it must hold."""

    def stack(count: int) -> nn.Module:
        layers = (nn.Linear(width, width) for _ in range(count))
        return nn.Sequential(*(map(fully_shard, layers) if mode == "fsdp" else layers))

    x = torch.ones(2, width)
    if mode == "pipeline":
        stages = [partial(stack, LAYERS // dpl.size())] * dpl.size()
        model = dpl.Pipeline(stages, nn.MSELoss(), microbatches=1)
    else:
        model = fully_shard(stack(LAYERS)) if mode == "fsdp" else stack(LAYERS)
    for parameter in model.parameters():
        parameter.requires_grad_(mode != "frozen" or parameter.dim() == 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    dpl.DistributedOptimizer(optimizer, model, shard=mode == "shard")

    def train() -> None:
        for _ in range(3):
            optimizer.zero_grad()
            model.train_step(x, x) if mode == "pipeline" else model(x).mean().backward()
            optimizer.step()

    return {"model": model, "optimizer": optimizer}, train


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) << 10


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def on_rank(task: str, mode: str, folder: str) -> None:
    """`train` trains and saves. `resume` is a new job that loads, trains, and loads once more."""
    dpl.init()
    if mode == "fsdp":
        dist.init_process_group("dpl")
    path, small = Path(folder, "run.pt"), Path(folder, "small.pt")
    parts, train = build(mode, 8)  # pays for lazy imports
    train()
    dpl.save(small, **parts)
    dpl.load(small, **parts)
    heap.give_back()
    base, peaks = memory("VmRSS:"), {}
    parts, train = build(mode, WIDTH)
    load = partial(dpl.load, path, **parts)
    phases = {"new": load, "resumed": train, "trained": load}
    phases = {"training": train} if task == "train" else phases
    for name, work in phases.items():
        reset_peak()
        work()
        peaks[name] = dpl.allgather_object(memory("VmHWM:") - base)
    if task == "train":
        dpl.save(path, **parts)
    timing.publish(peaks)


def peaks(mode: str, ranks: str = "2", *options: str) -> dict[str, float]:
    """Each rank is compared with itself, and the worst one counts."""
    found: dict[str, list[int]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for task in "train", "resume":
            launcher = ["dpl-run", "-np", ranks, "--cpu", "--timeout", "300", *options]
            command = [*launcher, __file__, task, mode, folder]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            found |= json.loads(output.splitlines()[-1])

    def worst(name: str, base: str) -> float:
        return max(own / other for own, other in zip(found[name], found[base], strict=True))

    return {
        "training": max(found["training"]) / (LAYERS * WIDTH * (WIDTH + 1)),
        "new": worst("new", "training"),
        "resumed": worst("resumed", "training"),
        "trained": worst("trained", "resumed"),
    }


def generators() -> dict[str, float]:
    """One process does all that rank 0 of a large job does, but for the transfers."""
    dpl.init()
    gather, scatter, outline = Transfers.gather, Transfers.scatter, fetch._outline
    seconds: dict[str, list[float]] = {"save": [], "load": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Transfers, "gather", lambda *args: gather(*args) * MANY_RANKS),
        mock.patch("dpl.train.transfer.collect.by_rank", lambda _: [0] * MANY_RANKS),
        mock.patch.object(Transfers, "scatter", lambda self, each: scatter(self, each[:1])),
        mock.patch.object(fetch, "_outline", lambda *a: outline(*a[:2], MANY_RANKS, a[3])),
    ):
        path = Path(folder, "run.pt")
        for _ in range(5):
            for name, call in ("save", dpl.save), ("load", dpl.load):
                start = time.perf_counter()
                call(path)
                seconds[name].append(time.perf_counter() - start)
        assert len(torch.load(path)["dpl"]["random"]) == MANY_RANKS
    return {name: statistics.median(times) for name, times in seconds.items()}


def main(task: str, *arguments: str) -> None:
    if task in ("train", "resume"):
        on_rank(task, *arguments)
    else:
        print(json.dumps({"peaks": peaks, "generators": generators}[task](*arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
