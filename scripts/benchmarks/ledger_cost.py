"""What the ledger behind `dpl-run --status` adds to a step.

    dpl-run -np 2 ledger_cost.py

That is far less than one step differs from the next, so two runs cannot be compared. Instead, this
times each call of the ledger and of its optimizer hooks within real steps, where the caches are
cold. The sum includes reading the clock, and leaves out only the frame around the loader's call.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import timing
import torch
import workloads
from torch import nn
from torch.optim import SGD, optimizer
from torch.utils.data import ConcatDataset, TensorDataset

import dpl
from dpl.profiling import torch_probes
from dpl_launcher.runtime.accounting.ledger import ledger


class Stopwatch:
    """Adds up the time in the functions that it wraps. A nested call counts once."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            if self._is_running:
                return function(*args)
            self._is_running, start = True, time.perf_counter()
            result = function(*args)
            self.seconds += time.perf_counter() - start
            self._is_running = False
            return result

        return timed


def time_the_ledger() -> Stopwatch:
    watch = Stopwatch()
    for name in ("enter", "count_batch"):
        setattr(ledger, name, watch.wrap(getattr(ledger, name)))
    for when in ("pre", "post"):
        hooks = vars(optimizer)[f"_global_optimizer_{when}_hooks"]
        (key,) = (key for key, hook in hooks.items() if hook.__module__ == torch_probes.__name__)
        hooks[key] = watch.wrap(hooks[key])
    return watch


def measure(workload: workloads.Workload, watch: Stopwatch, steps: int) -> dict[str, float]:
    """Times whole steps, from the loader to a clipped update."""
    model = workload.model
    opt = workload.optimizer(model.parameters())
    dpl.DistributedOptimizer(opt, model, max_grad_norm=workloads.MAX_GRAD_NORM)
    samples = ConcatDataset[Any]([TensorDataset(workload.inputs, workload.targets)] * steps)
    marks = []
    for x, y in dpl.DataLoader(samples, len(workload.inputs)):
        opt.zero_grad()
        nn.functional.cross_entropy(model(x).flatten(end_dim=-2), y.flatten()).backward()
        opt.step()
        marks.append((time.perf_counter(), watch.seconds))
    step, added = (
        statistics.median(later - earlier for earlier, later in itertools.pairwise(column))
        for column in zip(*marks, strict=True)
    )
    return {"step, ms": 1e3 * step, "ledger, µs": 1e6 * added, "percent": 100 * added / step}


def main() -> None:
    dpl.init()
    watch, labels = time_the_ledger(), torch.zeros(4, dtype=torch.int64)
    smallest = workloads.Workload(nn.Linear(4, 4), torch.ones(4, 4), labels, SGD, {})
    timing.publish(
        {
            "one small layer": measure(smallest, watch, 500),
            "lenet": measure(workloads.load("lenet"), watch, 100),
            "transformer": measure(workloads.load("transformer"), watch, 12),
        }
    )


if __name__ == "__main__":
    main()
