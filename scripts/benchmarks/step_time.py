"""Seconds for a whole step (forward, backward, reduce, clip, update) of several systems.

    dpl-run -np 2 step_time.py WORKLOAD SYSTEM...

`silent` trains on this rank's share and never communicates; `whole` trains on the whole batch.
A system's name may end in `+fused`, for the optimizer's fused=True.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import timing
import workloads
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from workloads import MAX_GRAD_NORM, Workload

import dpl

SYSTEMS = ("whole", "silent", "ddp", "ddp-zero", "dpl", "dpl-shard", "dpl-bf16")
_DPL_OPTIONS: dict[str, dict[str, Any]] = {
    "dpl": {},
    "dpl-shard": {"shard": True},
    "dpl-bf16": {"compression": "bf16"},
}


def build(name: str, workload: Workload) -> Callable[[], None]:
    system, _, fused = name.partition("+")
    if system not in SYSTEMS:
        raise SystemExit(f"unknown system {system!r}; choose from {', '.join(SYSTEMS)}")
    model: nn.Module = copy.deepcopy(workload.model).to(dpl.device())
    parameters = list(model.parameters())
    options = {"fused": True} if fused else {}
    optimizer = workload.optimizer(parameters, **options)
    share = (0, 1) if system == "whole" else (dpl.rank(), dpl.size())
    loss_of = workload.loss_on(*share, dpl.device())
    clip: Callable[[], object] = partial(nn.utils.clip_grad_norm_, parameters, MAX_GRAD_NORM)

    if system in _DPL_OPTIONS:
        dpl.DistributedOptimizer(
            optimizer, model, max_grad_norm=MAX_GRAD_NORM, **_DPL_OPTIONS[system]
        )
        clip = lambda: None  # noqa: E731
    elif system in ("whole", "silent"):
        dpl.local(model)
    else:
        timing.start_torch_distributed()
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        if system == "ddp-zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = ZeroRedundancyOptimizer(
                parameters,
                workload.optimizer_class,
                parameters_as_bucket_view=True,
                **workload.options | options,
            )

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model).backward()
        clip()
        optimizer.step()

    return step if system in _DPL_OPTIONS else timing.as_peer(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("systems", nargs="+")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    dpl.init()
    workload = workloads.load(arguments.workload)
    steps = {name: build(name, workload) for name in arguments.systems}
    timing.publish(timing.medians(steps, arguments.rounds))


if __name__ == "__main__":
    main()
