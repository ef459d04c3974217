"""Seconds for a step of dpl and of DDP, both on NCCL, on a launch-bound and a GPU-bound model.

    dpl-run gpu_step.py
    dpl-run --share-gpus -np 2 gpu_step.py      # on one GPU

The two take turns within one run. Both clip to the same norm and use AdamW's fused kernel. Beside
the step's time, it gives the processor time in which the host queues that step.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping

import step_time
import timing
import torch
import workloads

import dpl


def models(tiny: bool) -> dict[str, workloads.Workload]:
    torch.manual_seed(0)
    if tiny:
        return {
            "launch-bound": workloads.deep(blocks=4),
            "GPU-bound": workloads.transformer(64, 16, (dpl.size(), 8)),
        }
    return {
        "launch-bound": workloads.deep(),
        # 21M parameters and 8,192 tokens for each rank: about a teraflop a step.
        "GPU-bound": workloads.transformer(2048, 512, (32 * dpl.size(), 256)),
    }


def on_the_host(
    steps: Mapping[str, Callable[[], None]], rounds: int
) -> dict[str, dict[str, float]]:
    """Means over the rounds and the ranks, since some systems' clocks tick only every 10 ms."""
    clock, own = timing.ProcessorClock(), []
    for name in timing.turns(steps, rounds):
        timing.line_up()
        own.append((name, clock.seconds_for(steps[name])))
    samples = [sample for theirs in dpl.allgather_object(own) for sample in theirs]
    return {
        f"host, {threads}": {
            system: statistics.mean(each[threads] for name, each in samples if name == system)
            for system in steps
        }
        for threads in clock.NAMES
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tiny", action="store_true", help="only to try this script")
    arguments = parser.parse_args()
    dpl.init("nccl")
    found, rounds = {}, arguments.rounds
    for name, workload in models(arguments.tiny).items():
        steps = {each: step_time.build(f"{each}+fused", workload) for each in ("dpl", "ddp")}
        found[name] = {"step": timing.medians(steps, rounds)} | on_the_host(steps, rounds)
    uuids = dpl.allgather_object(str(torch.cuda.get_device_properties(dpl.device()).uuid))
    timing.publish({"models": found, "shared": len(set(uuids)) < len(uuids)})


if __name__ == "__main__":
    main()
