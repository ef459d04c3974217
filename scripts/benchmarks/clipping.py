"""dpl.clip_grad_norm_ against torch's, on LSTM(1024,1024) + LSTM(256,256) + Linear(100,10000).

Prints one JSON line with median milliseconds and their ratio (below 1: dpl is faster), for each
thread count, both where the gradients are over the limit and where they are under it.
"""

import argparse
import json
import statistics
import time

import torch
from torch import nn

import dpl

CONTENDERS = {"dpl": dpl.clip_grad_norm_, "torch": nn.utils.clip_grad_norm_}


def measure(parameters: list[nn.Parameter], limit: float, repeats: int) -> dict[str, float]:
    """`limit` is the allowed norm, as a multiple of the gradients' own."""
    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters]).item()
    for repeat in range(repeats):
        for name in sorted(CONTENDERS, reverse=repeat % 2 == 1):
            began = time.perf_counter()
            CONTENDERS[name](parameters, norm * limit)
            times[name].append(time.perf_counter() - began)
            norm *= min(limit, 1)
    medians = {name: 1000 * statistics.median(each) for name, each in times.items()}
    medians["ratio"] = medians["dpl"] / medians["torch"]
    return {name: round(figure, 3) for name, figure in medians.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=60)
    options = parser.parse_args()
    model = nn.ModuleList([nn.LSTM(1024, 1024), nn.LSTM(256, 256), nn.Linear(100, 10000)])
    parameters, results = list(model.parameters()), []
    for threads in options.threads:
        torch.set_num_threads(threads)
        for case, limit in ("over", 0.99), ("under", 2):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            figures = measure(parameters, limit, options.repeats)
            results.append({"threads": threads, "limit": case, **figures})
    print(json.dumps({"benchmark": "clipping", "results": results}))


if __name__ == "__main__":
    main()
