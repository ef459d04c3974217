"""What a steady step of GPT-2 costs the host under dpl and under DDP, on mock GPUs.

    CUDA_MOCK_NO_SPIN=1 scripts/mock-gpus --count-only dpl-run -np 2 host_cost.py VARIANT

torch's CUDA build, its allocator, its NCCL process group and CuPy are real. Calls of CUDA and NCCL
are counted and return at once, so the times leave out what the real libraries would take for them.
That variable makes a rank sleep while it waits for its peer, so that waiting is not counted.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import timing
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dpl
from dpl.train.sharding.ownership import EvenBlocks

TOKENS = 16  # of a sample. No kernel computes, so its size changes only the memory.
SAMPLES = 1 << 16  # so that no job comes to the end of an epoch
WARM_UP = 10  # steps, of which the last has no check for drift
COLD = "all threads, cold"
ELAPSED = "elapsed"  # until the step is queued, with the waits for the other rank
Step = Callable[[], None]
Sample = dict[str, float]


class System(NamedTuple):
    kind: str
    clips: bool = False
    shards: bool = False
    passes: int = 0  # on a loader's samples, one each. With 0 there is one, on tokens that stay.
    loader: Callable[..., Iterable[Any]] = dpl.DataLoader  # under dpl


def _with_yardsticks(systems: dict[str, System], passes: int = 0) -> dict[str, System]:
    systems = {"No communication": System("silent"), "DDP": System("ddp")} | systems
    return {name: system._replace(passes=passes) for name, system in systems.items()}


def _weighted(*args: Any, **options: Any) -> Iterable[Any]:
    """The ranks have different numbers of tokens, as they do on real text."""
    return dpl.DataLoader(*args, weight_fn=lambda _: TOKENS - dpl.rank(), **options)


# A job has one of these. Each pass looks at all wrapped models, and a script seldom has several.
VARIANTS = {
    "plain": _with_yardsticks({"DDP, bucket views": System("ddp-view"), "dpl": System("dpl")}),
    "clipped": _with_yardsticks(
        {
            "DDP, bucket views, clipped": System("ddp-view", clips=True),
            "dpl, `max_grad_norm`": System("dpl", clips=True),
        }
    ),
    "sharded": _with_yardsticks(
        {
            "DDP, bucket views, ZeRO": System("ddp-view", shards=True),
            "dpl, `shard=True`": System("dpl", shards=True),
        }
    ),
    "loader": _with_yardsticks({"dpl, `DataLoader`": System("dpl")}, passes=1),
    "accumulation": _with_yardsticks({"dpl, `no_sync()`": System("dpl")}, passes=4),
    "weighted": _with_yardsticks(
        {"dpl, `no_sync()`, `weight_fn`": System("dpl", loader=_weighted)}, passes=4
    ),
    "microbatches": _with_yardsticks(
        {"dpl, `MicrobatchLoader`": System("dpl", loader=dpl.MicrobatchLoader)}, passes=4
    ),
}


class Gpt2(nn.Module):
    """124M parameters in 148 tensors. The mocks never touch their memory."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        options: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(768, 12, 3072, 0, **options) for _ in range(12)]
        self.blocks = nn.Sequential(*layers, nn.LayerNorm(768))

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        logits = self.blocks(self.words(tokens) + self.places(places)) @ self.words.weight.t()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def batches_for(system: System) -> Iterator[Any]:
    if not system.passes:
        return repeat([torch.zeros(1, TOKENS, dtype=torch.int64, device=dpl.device())])
    dataset = TensorDataset(torch.zeros(SAMPLES, TOKENS, dtype=torch.int64))
    if system.kind != "dpl":
        sampler: Any = DistributedSampler(dataset, dpl.size(), dpl.rank())
        return iter(DataLoader(dataset, sampler=sampler))
    if system.loader is dpl.MicrobatchLoader:
        whole = system.passes * dpl.size()
        return iter(system.loader(dataset, whole, microbatch_size=1, shuffle=True))
    return iter(system.loader(dataset, dpl.size(), shuffle=True))


def build(system: System) -> Step:
    with dpl.device():
        model: Any = Gpt2()
    parameters = list(model.parameters())
    optimizer: Optimizer = AdamW(parameters, fused=True)
    if system.kind == "dpl":
        limit = 1.0 if system.clips else None
        dpl.DistributedOptimizer(optimizer, model, max_grad_norm=limit, shard=system.shards)
    elif system.kind != "silent":
        if system.shards:
            optimizer = ZeroRedundancyOptimizer(
                parameters, AdamW, parameters_as_bucket_view=True, fused=True
            )
        model = DistributedDataParallel(model, gradient_as_bucket_view=system.kind == "ddp-view")
    clips_itself = system.clips and system.kind != "dpl"
    batches, device = batches_for(system), dpl.device()
    no_sync = getattr(optimizer if system.kind == "dpl" else model, "no_sync", nullcontext)

    def loss_of(batch: Sequence[Tensor]) -> Any:
        return model(batch[0].to(device, non_blocking=True))

    def accumulate() -> None:
        for number in range(1, system.passes + 1):
            with no_sync() if number < system.passes else nullcontext():
                (loss_of(next(batches)) / system.passes).backward()

    def step() -> None:
        optimizer.zero_grad()
        if system.loader is dpl.MicrobatchLoader:
            next(batches).backward(loss_of)
        elif system.passes > 1:
            accumulate()
        else:
            loss_of(next(batches)).backward()
        if clips_itself:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return step if system.kind == "dpl" else timing.as_peer(step)


def warmed_up(system: System) -> tuple[Step, int]:
    """The system's step, and the most bytes that it holds on the device during one."""
    others = torch.cuda.memory_allocated()
    step = build(system)
    for number in range(WARM_UP):
        if number == WARM_UP // 2:
            time.sleep(0.5)  # DDP's first buckets live until its watchdog has polled their work
        torch.cuda.reset_peak_memory_stats()
        step()
    return step, torch.cuda.max_memory_allocated() - others


def sample_in_turns(steps: dict[str, Step], rounds: int) -> dict[str, list[Sample]]:
    """Processor seconds and the mocks' counts, for each turn of both ranks.

    A turn has two steps. The second follows one like itself, as in a job. The first follows another
    system's, which has pushed its code and data out of the caches, and is kept as `COLD`.
    """
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
    from support import cuda_mock

    counted = cuda_mock.counts if "CUDA_MOCK" in os.environ else dict
    clock = timing.ProcessorClock()
    samples: dict[str, list[Sample]] = {name: [] for name in steps}
    for name in timing.turns(steps, rounds):
        timing.line_up()
        cold = clock.seconds_for(steps[name])["all threads"]
        timing.line_up()
        before = counted()
        start = time.perf_counter()
        seconds = clock.seconds_for(steps[name]) | {COLD: cold}
        seconds[ELAPSED] = time.perf_counter() - start
        counts = {key: n - before.get(key, 0) for key, n in counted().items()}
        samples[name].append(seconds | counts)
    by_rank = dpl.allgather_object(samples)
    return {name: [each for theirs in by_rank for each in theirs[name]] for name in steps}


def summary(samples: list[Sample], silent: list[Sample]) -> dict[str, Sample]:
    """The medians, and those of the differences to the silent step of the same round."""
    pairs = list(zip(samples, silent, strict=True))
    return {
        "whole": {key: statistics.median(s.get(key, 0) for s in samples) for key in samples[-1]},
        "added": {
            key: statistics.median(own[key] - base[key] for own, base in pairs)
            for key in (*timing.ProcessorClock.NAMES, COLD, ELAPSED)
        },
    }


def gathering(ranks: int) -> dict[str, float]:
    """How the shards of so many ranks would be gathered."""
    with torch.device("meta"):
        parameters: list[Tensor] = list(Gpt2().parameters())
    blocks: list[Tensor] = []
    ownership = EvenBlocks(parameters, 0, ranks)
    ownership.point_at(parameters)
    ownership.gather(SimpleNamespace(allgather_each=blocks.extend))
    own = {id(parameter.untyped_storage()) for parameter in parameters}
    packed = sum(block.nbytes for block in blocks if id(block.untyped_storage()) not in own)
    return {"calls": len(blocks), "packed": packed / sum(p.nbytes for p in parameters)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    dpl.init("nccl")
    dist.init_process_group("nccl")
    build(System("silent"))()  # cuBLAS's workspaces stay, and belong to no system
    steps, peaks = {}, {}
    for name, system in VARIANTS[arguments.variant].items():
        steps[name], peaks[name] = warmed_up(system)
    samples = sample_in_turns(steps, arguments.rounds)
    silent = next(iter(samples.values()))
    systems = {name: summary(samples[name], silent) | {"peak": peaks[name]} for name in steps}
    timing.publish({"systems": systems, "gathering": gathering(8)})


if __name__ == "__main__":
    main()
