"""Seconds for a step of DistributedDataParallel, or for one all-reduce, on two backends.

    dpl-run -np 2 ddp_backend.py WORKLOAD
    dpl-run -np 2 ddp_backend.py allreduce

The backends are dpl and torch's own: Gloo on CPUs, NCCL on GPUs.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import timing
import torch
import torch.distributed as dist
import workloads
from allreduce_time import SIZES
from torch.nn.parallel import DistributedDataParallel

import dpl


def step_on(group: dist.ProcessGroup, workload: workloads.Workload) -> Callable[[], None]:
    model = copy.deepcopy(workload.model).to(dpl.device())
    parameters = list(model.parameters())
    optimizer = workload.optimizer(parameters)
    loss_of = workload.loss_on(dpl.rank(), dpl.size(), dpl.device())
    replica = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(replica).backward()
        torch.nn.utils.clip_grad_norm_(parameters, workloads.MAX_GRAD_NORM)
        optimizer.step()

    return step


def allreduce_times(groups: dict[str, dist.ProcessGroup], length: int) -> dict[str, float]:
    tensor = torch.empty(length // 4, device=dpl.device()).fill_(0)
    calls = {name: partial(dist.all_reduce, tensor, group=group) for name, group in groups.items()}
    return timing.medians(calls, 11, 0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*workloads.WORKLOADS, "allreduce"])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    dpl.init()
    timing.start_torch_distributed()
    groups = {str(dist.get_backend()): dist.new_group(), "dpl": dist.new_group(backend="dpl")}
    if arguments.workload == "allreduce":
        timing.publish({label: allreduce_times(groups, length) for label, length in SIZES.items()})
    else:
        workload = workloads.load(arguments.workload)
        steps = {name: step_on(group, workload) for name, group in groups.items()}
        timing.publish(timing.medians(steps, arguments.rounds))


if __name__ == "__main__":
    main()
