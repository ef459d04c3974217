"""A rank's memory in bytes. Each system needs a process of its own.

dpl-run -np 1 memory.py peak silent       (a world of one, so that MPI's memory counts against dpl)
dpl-run -np 2 memory.py peak dpl|dpl-shard
dpl-run -np 2 memory.py growth dpl|dpl-shard
"""

import argparse
import resource

import psutil
import step_time
import timing
import workloads

import dpl

GROWTH_STEPS = 10_000


def peak(system: str, workload: workloads.Workload) -> dict[str, int]:
    step = step_time.build(system, workload)
    for _ in range(10):
        step()
    gradients = sum(parameter.nbytes for parameter in workload.model.parameters())
    # In KiB on Linux.
    return {
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
        "gradients": gradients,
    }


def growth(system: str) -> dict[str, int]:
    step = step_time.build(system, workloads.deep(blocks=2))
    resident = []
    for steps in (1000, GROWTH_STEPS):  # the first lot fills the bounded caches
        for _ in range(steps):
            step()
        resident.append(psutil.Process().memory_info().rss)
    return {"growth": resident[1] - resident[0], "steps": GROWTH_STEPS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("peak", "growth"))
    parser.add_argument("system", choices=step_time.SYSTEMS)
    arguments = parser.parse_args()
    dpl.init()
    if arguments.measure == "growth":
        timing.publish(growth(arguments.system))
    else:
        workload = workloads.load("wide")
        rows = 64 * dpl.size()  # the same activations on each rank, however many there are
        workload.inputs, workload.targets = workload.inputs[:rows], workload.targets[:rows]
        timing.publish(peak(arguments.system, workload))


if __name__ == "__main__":
    main()
