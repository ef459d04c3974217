"""What dpl.Lamb's fixed order of summation costs, against the same step with torch._foreach_norm.

Prints one JSON line with median milliseconds for each thread count. `cost` is the extra time spent
in the norms, as a share of the step with torch's norms; below 0, the fixed order is faster.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import timing
import torch
from torch import Tensor, nn

import dpl
from dpl.train import lamb

Norms = Callable[[Sequence[Tensor]], list[float]]


def torch_norms(values: Sequence[Tensor]) -> list[float]:
    return [norm.item() for norm in torch._foreach_norm(values)]


CONTENDERS: dict[str, Norms] = {"fixed": lamb._norms, "foreach": torch_norms}


def step(optimizer: lamb.Lamb, norms: Norms, seconds_in_norms: list[float]) -> None:
    def timed(values: Sequence[Tensor]) -> list[float]:
        began = time.perf_counter()
        result = norms(values)
        seconds_in_norms[-1] += time.perf_counter() - began
        return result

    seconds_in_norms.append(0)
    with mock.patch.object(lamb, "_norms", timed):
        optimizer.step()


def measure(optimizer: lamb.Lamb, rounds: int) -> dict[str, float]:
    in_norms: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    steps = {name: partial(step, optimizer, CONTENDERS[name], in_norms[name]) for name in in_norms}
    figures = {}
    for name, seconds in timing.medians(steps, rounds, seconds=0.04).items():
        figures[f"{name}_step"] = 1000 * seconds
        figures[f"{name}_norms"] = 1000 * statistics.median(in_norms[name])
    figures["cost"] = (figures["fixed_norms"] - figures["foreach_norms"]) / figures["foreach_step"]
    return {name: round(figure, 3) for name, figure in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    dpl.init()
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8) for _ in range(4)))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer, results = lamb.Lamb(model.parameters()), []
    for threads in options.threads:
        torch.set_num_threads(threads)
        results.append({"threads": threads, **measure(optimizer, options.rounds)})
    timing.publish({"benchmark": "lamb", "results": results})


if __name__ == "__main__":
    main()
