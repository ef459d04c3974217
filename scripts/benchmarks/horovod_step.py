"""Seconds for a whole step of a script written for Horovod, beside one that never communicates.

dpl-run -np 2 horovod_step.py WORKLOAD
"""

import argparse
import copy
from collections.abc import Callable

import step_time
import timing
import workloads
from torch import nn

import dpl
import dpl.compat.horovod.torch as hvd


def horovod_style(workload: workloads.Workload) -> Callable[[], None]:
    model = copy.deepcopy(workload.model).to(dpl.device())
    parameters = list(model.parameters())
    optimizer = hvd.DistributedOptimizer(workload.optimizer(parameters), model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    loss_of = workload.loss_on(hvd.rank(), hvd.size(), dpl.device())

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(parameters, workloads.MAX_GRAD_NORM)
        with optimizer.skip_synchronize():
            optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    hvd.init()
    workload = workloads.load(arguments.workload)
    steps = {"silent": step_time.build("silent", workload), "horovod": horovod_style(workload)}
    timing.publish(timing.medians(steps, arguments.rounds))


if __name__ == "__main__":
    main()
