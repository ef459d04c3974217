"""What dpl.Lamb's fixed order of summation costs, against the same step with torch._foreach_norm.

Prints one JSON line with median milliseconds for each thread count. `cost` is the extra time spent
in the norms, as a share of the step with torch's norms; below 0, the fixed order is faster.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

import torch
from torch import Tensor, nn

from dpl.train import lamb

Norms = Callable[[Sequence[Tensor]], list[float]]


def torch_norms(values: Sequence[Tensor]) -> list[float]:
    return [norm.item() for norm in torch._foreach_norm(values)]


CONTENDERS: dict[str, Norms] = {"fixed": lamb._norms, "foreach": torch_norms}


def time_step(optimizer: lamb.Lamb, norms: Norms) -> tuple[float, float]:
    """The seconds of one step, and those of the norms within it."""
    spent = []

    def timed(values: Sequence[Tensor]) -> list[float]:
        began = time.perf_counter()
        result = norms(values)
        spent.append(time.perf_counter() - began)
        return result

    with mock.patch.object(lamb, "_norms", timed):
        began = time.perf_counter()
        optimizer.step()
        return time.perf_counter() - began, sum(spent)


def measure(optimizer: lamb.Lamb, repeats: int) -> dict[str, float]:
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in CONTENDERS}
    for repeat in range(repeats):
        for name in sorted(CONTENDERS, reverse=repeat % 2 == 1):
            times[name].append(time_step(optimizer, CONTENDERS[name]))
    figures = {
        f"{name}_{part}": 1000 * statistics.median(column)
        for name, rows in times.items()
        for part, column in zip(("step", "norms"), zip(*rows, strict=True), strict=True)
    }
    figures["cost"] = (figures["fixed_norms"] - figures["foreach_norms"]) / figures["foreach_step"]
    return {name: round(figure, 3) for name, figure in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=25)
    options = parser.parse_args()
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8) for _ in range(4)))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer, results = lamb.Lamb(model.parameters()), []
    optimizer.step()
    for threads in options.threads:
        torch.set_num_threads(threads)
        results.append({"threads": threads, **measure(optimizer, options.repeats)})
    print(json.dumps({"benchmark": "lamb", "results": results}))


if __name__ == "__main__":
    main()
