"""What the ledger behind `dpl-run --status` adds to a step, and to a small all-reduce.

    dpl-run -np 2 ledger_cost.py

No option turns the ledger off, so this takes its entries and hooks out by hand. Calls with and
without it alternate, and the figure is the median of their differences.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import timing
import torch
import workloads
from torch import nn
from torch.optim import SGD, optimizer
from torch.utils.data import TensorDataset

import dpl
from dpl import _torch
from dpl.profiling import torch_probes
from dpl_launcher.runtime.accounting.ledger import ledger


@contextmanager
def without_ledger() -> Iterator[None]:
    with ExitStack() as stack:
        for name, builtin in ("enter", abs), ("count_batch", "".format):
            stack.enter_context(mock.patch.object(ledger, name, builtin))
        for owner, name in _torch.loader_methods():
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name).__wrapped__))
        for when in ("pre", "post"):
            hooks = vars(optimizer)[f"_global_optimizer_{when}_hooks"]
            others = {n: h for n, h in hooks.items() if h.__module__ != torch_probes.__name__}
            stack.enter_context(mock.patch.dict(hooks, others, clear=True))
        yield


def step_of(workload: workloads.Workload) -> Callable[[], None]:
    """A whole step, from the loader to a clipped update."""
    model, size = workload.model, len(workload.inputs)
    opt = workload.optimizer(model.parameters())
    dpl.DistributedOptimizer(opt, model, max_grad_norm=workloads.MAX_GRAD_NORM)
    samples = TensorDataset(workload.inputs, workload.targets)
    loader = dpl.DataLoader(torch.utils.data.ConcatDataset([samples] * 50), size)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        x, y = next(batches)
        opt.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        opt.step()

    return step


def measure(work: Callable[[], object], rounds: int, calls: int = 1) -> dict[str, float]:
    """Returns the microseconds of a call without the ledger, and those that it adds."""
    seconds: dict[str, list[float]] = {"with": [], "without": []}
    for name in timing.turns(seconds, rounds):
        with without_ledger() if name == "without" else nullcontext():
            work()  # so that neither side pays for the change
            start = time.perf_counter()
            for _ in range(calls):
                work()
            seconds[name].append((time.perf_counter() - start) / calls)
    added = [a - b for a, b in zip(seconds["with"], seconds["without"], strict=True)]
    low, _, high = statistics.quantiles(added)
    return {
        "without": 1e6 * statistics.median(seconds["without"]),
        "added": 1e6 * statistics.median(added),
        "standard error": 1e6 * 0.93 * (high - low) / len(added) ** 0.5,  # of a median
    }


def main() -> None:
    dpl.init()
    labels = torch.zeros(4, dtype=torch.int64)
    smallest = workloads.Workload(nn.Linear(4, 4), torch.ones(4, 4), labels, SGD, {})
    timing.publish(
        {
            "all-reduce of 4 KiB": measure(partial(dpl.allreduce, torch.zeros(1024)), 200, 100),
            "step of one small layer": measure(step_of(smallest), 300, 5),
            "step of lenet": measure(step_of(workloads.lenet()), 500),
        }
    )


if __name__ == "__main__":
    main()
