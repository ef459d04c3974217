"""Measures what dpl gains by choosing the split: by speed, by memory, and by an update's cost.

    dpl-run -np 2 fastest_split.py straggler|equal|memory|failures|muon|planner|pass-cost

`straggler` and `memory` are for CPUs. `pass-cost` also runs on one rank.
"""

import argparse
import contextlib
import copy
import math
import os
import random
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
import timing
import torch
import uneven_lengths
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from uneven_lengths import ByteModel, collate, loss_of

import dpl
from dpl.train.balance.pace import Pace, Speeds
from dpl.train.loader.shares import divide
from dpl.train.microbatches import plan
from dpl.train.microbatches.retry import is_out_of_memory

BATCH, STEPS = 48, 2  # the steps in each turn
Turn = Callable[[], object]


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01)


def copies(model: nn.Module, *names: str) -> dict[str, nn.Module]:
    return {name: copy.deepcopy(model).to(dpl.device()) for name in names}


def difference(first: nn.Module, second: nn.Module) -> float:
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


def with_ddp(model: nn.Module, samples: Any) -> Turn:
    timing.start_torch_distributed()
    wrapped, optimizer = DistributedDataParallel(model, gradient_as_bucket_view=True), sgd(model)

    def turn() -> None:
        for batch in samples.split(BATCH):
            optimizer.zero_grad()
            loss_of(wrapped, collate(list(batch[dpl.rank() :: dpl.size()]))).backward()
            optimizer.step()

    return turn


def with_shares(model: nn.Module, samples: Any, balance: bool, shares: list[int]) -> Turn:
    optimizer = dpl.DistributedOptimizer(sgd(model), model)
    loader = dpl.DataLoader(samples, BATCH, collate_fn=collate, balance=balance)

    def turn() -> None:
        for share in loader:
            optimizer.zero_grad()
            loss_of(model, share).backward()
            optimizer.step()
            shares.append(loader.samples)

    return turn


def with_retry(model: nn.Module, loader: dpl.MicrobatchLoader[Any]) -> Callable[[], list[int]]:
    optimizer = dpl.DistributedOptimizer(sgd(model), model)

    def turn() -> list[int]:
        """Returns the padded tokens of each pass that it has begun."""
        sizes = []

        def noted_loss(part: tuple[Tensor, Tensor]) -> Tensor:
            sizes.append(part[0].numel())
            return loss_of(model, part)

        for batch in loader:
            optimizer.zero_grad()
            batch.backward(noted_loss)
            optimizer.step()
        return sizes

    return turn


@contextlib.contextmanager
def busy_process_beside(rank: int) -> Iterator[None]:
    if dpl.rank() != rank:
        yield
        return
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:  # on this core
        try:
            yield
        finally:
            process.kill()


def processor_seconds() -> np.ndarray:
    """Collective: the whole machine's, and those of the ranks with their children that ended."""
    times = psutil.cpu_times()
    own = sum(dpl.allgather_object(sum(os.times()[:4])))
    return np.array([times.user + times.nice + times.system + times.steal, own])


def straggler() -> dict[str, Any]:
    """One rank shares its core, and then the other. Steps 11 to 20 of each phase are timed."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[dpl.local_rank() % len(cores)]})
    samples, shares = torch.randint(256, [STEPS * BATCH, 65]), list[int]()
    models = copies(ByteModel(), "ddp", "even", "balanced")
    turns = {
        "ddp": with_ddp(models["ddp"], samples),
        "even": with_shares(models["even"], samples, False, []),
        "balanced": with_shares(models["balanced"], samples, True, shares),
    }
    phases = []
    for slow in range(2):
        before = processor_seconds()
        with busy_process_beside(slow):
            for _ in range(2):
                seconds = timing.in_turns(turns, dict.fromkeys(turns, 1), 10 // STEPS)
        machine, job = processor_seconds() - before
        # Other programs run on the fast rank's core, and so lower the gain.
        phases.append({n: s / STEPS for n, s in seconds.items()} | {"others": 1 - job / machine})
    apart = difference(models["ddp"], models["balanced"])
    return {"phases": phases, "shares": shares, "difference": apart}


def equal() -> dict[str, Any]:
    samples, shares = torch.randint(256, [STEPS * BATCH, 33]), list[int]()
    models = copies(ByteModel(), "even", "balanced")
    turns = {
        "even": with_shares(models["even"], samples, False, []),
        "balanced": with_shares(models["balanced"], samples, True, shares),
    }
    seconds = timing.in_turns(turns, dict.fromkeys(turns, 1), 80)
    changes = int(np.count_nonzero(np.diff(shares)))
    return {name: each / STEPS for name, each in seconds.items()} | {"changes": changes}


def memory() -> dict[str, Any]:
    """Each rank has addresses for less than half of its share. The peers are all sizes that fit."""
    samples, model = torch.randint(256, [2 * BATCH, 129]), ByteModel()
    loader = partial(dpl.MicrobatchLoader, samples, 2 * BATCH, collate_fn=collate)
    turns = {"found": with_retry(copy.deepcopy(model), loader())}
    with_retry(copy.deepcopy(model), loader(microbatch_size=2))()  # libraries take their memory

    def fits(size: int) -> bool:
        try:
            loss_of(model, collate(list(samples[:size]))).backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    limits = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + (120 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
    tried = dpl.allgather_object([tokens // 128 for tokens in turns["found"]()])
    fitting = min(dpl.allgather_object([n for n in (4, 8, 12, 16, 24, 48) if fits(n)]), key=len)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    for size in fitting:
        turns[str(size)] = with_retry(copy.deepcopy(model), loader(microbatch_size=size))
    return {"seconds": timing.in_turns(turns, dict.fromkeys(turns, 1), 7), "tried": tried}


def failures() -> dict[str, Any]:
    """Raises torch's error in the hooks of random layers and parameters, until it has 100 times."""
    models = copies(ByteModel(width=16).double(), "harmed", "alone")
    samples, draw = torch.randint(256, [BATCH, 9]), random.Random(dpl.rank())
    count = left = steps = 0

    def strike(*_: object) -> None:
        nonlocal count, left
        if left and draw.random() < 0.01:
            count, left = count + 1, left - 1
            raise torch.OutOfMemoryError

    for module in models["harmed"].modules():
        module.register_forward_pre_hook(strike)
    for parameter in models["harmed"].parameters():
        parameter.register_post_accumulate_grad_hook(strike)
    harmed, alone = models.values()
    optimizers = dpl.DistributedOptimizer(sgd(harmed), harmed), sgd(alone)
    while (total := sum(dpl.allgather_object(count))) < 100:
        for batch in dpl.MicrobatchLoader(samples, BATCH, collate_fn=collate):
            left, steps = 2, steps + 1
            batch.backward(partial(loss_of, harmed))
            loss_of(alone, collate(list(samples))).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return {"failures": total, "steps": steps, "difference": difference(harmed, alone)}


def muon() -> dict[str, float]:
    """Under DDP each rank makes the whole update, which is the plain optimizer's step."""
    width = 128 if dpl.device().type == "cpu" else 1024
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * 3
    models = copies(nn.ParameterList(map(torch.randn, shapes)), "ddp", "sharded")
    optimizers = {name: torch.optim.Muon(each.parameters()) for name, each in models.items()}
    dpl.DistributedOptimizer(optimizers["sharded"], models["sharded"], shard=True)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for name in timing.turns(models, 5):
        optimizers[name].zero_grad()
        torch.stack([each.sin().sum() for each in models[name].parameters()]).sum().backward()
        seconds[name] += timing.in_turns({name: optimizers[name].step}, {name: 1}, 1).values()
    medians = {name: float(np.median(times)) for name, times in seconds.items()}
    return medians | {"difference": difference(*models.values())}


def planner() -> dict[str, Any]:
    """The slowest of 256 simulated ranks, over a split into any fractions by their true speeds.

    Every 50 steps a fifth of the ranks get new speeds. It looks at steps 21, 36 and 50 after that.
    """
    known = np.array([len(each) - 1 for each in uneven_lengths.paragraphs(str.encode, 4096)])
    limits, found = plan.Limits(None, uneven_lengths.MAX_TOKENS, 100), {}
    for noise in 0.01, 0.03:
        generator, learned = np.random.default_rng(0), Speeds(256)
        true, ratios = generator.choice([1, 0.7, 0.4], 256), dict[str, list[float]]()
        for step in range(300):
            if step % 50 == 0:
                true = np.where(generator.random(256) < 0.2, generator.uniform(0.4, 1, 256), true)
            learned.add(true * generator.lognormal(0, noise, 256))
            if step % 50 not in (20, 35, 49):
                continue
            speeds = learned.values.tolist()
            for each in 16, 64:
                counts = divide(256 * each, 256, 1, Pace(tuple(speeds), (math.inf,) * 256))
                lengths = generator.choice(known, 256 * each)
                hands = [lengths[hand] for hand in plan.deal(lengths, speeds, limits)]
                hands.append(np.sort(lengths)[::-1])  # all on one rank, which costs the least
                *costs, least = (plan.cost_of_cut(h, plan.cut(h, limits), 100) for h in hands)
                for kind, own, whole in ("equal", counts, 256 * each), ("uneven", costs, least):
                    ratio = max(own / true) * true.sum() / whole
                    ratios.setdefault(f"{each} of {kind} length", []).append(ratio)
        found[f"{noise:.0%}"] = {k: [np.mean(each), max(each)] for k, each in ratios.items()}
    return found


def pass_cost() -> dict[str, Any]:
    """Paragraphs of uneven length, under the default `pass_cost` and under the measured one."""
    on_gpu = dpl.device().type == "cuda"
    samples = uneven_lengths.paragraphs(str.encode, 1024 if on_gpu else 96)
    lengths = [len(each) - 1 for each in samples]
    loader = partial(dpl.MicrobatchLoader, samples, 32, lengths=lengths, collate_fn=collate)
    loaders = {"default": loader(), "measured": loader(balance=True)}
    models = copies(ByteModel(1024 if on_gpu else 128), *loaders)
    turns = {name: with_retry(models[name], each) for name, each in loaders.items()}
    seconds = [timing.in_turns(turns, dict.fromkeys(turns, 1), 3) for _ in range(2)][-1]
    return {
        name: {
            "seconds": seconds[name] / len(each),
            "pass_cost": each._planner._limits.pass_cost,
            "tokens": sum(dpl.allgather_object(sum(turns[name]()))) / sum(lengths),
        }
        for name, each in loaders.items()
    }


def main() -> None:
    kinds: list[Callable[[], Any]] = [straggler, equal, memory, failures, muon, planner, pass_cost]
    by_name = {kind.__name__.replace("_", "-"): kind for kind in kinds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=by_name)
    names = parser.parse_args().kinds
    dpl.init()
    torch.manual_seed(0)
    timing.publish({name: by_name[name]() for name in names})


if __name__ == "__main__":
    main()
