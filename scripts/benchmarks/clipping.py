"""dpl.clip_grad_norm_ against torch's, on LSTM(1024,1024) + LSTM(256,256) + Linear(100,10000).

Prints one JSON line with median milliseconds and their ratio (below 1: dpl is faster), for each
thread count, both where the gradients are over the limit and where they are under it.
"""

import argparse
from collections.abc import Callable
from functools import partial

import timing
import torch
from torch import nn

import dpl

CONTENDERS = {"dpl": dpl.clip_grad_norm_, "torch": nn.utils.clip_grad_norm_}


def measure(parameters: list[nn.Parameter], limit: float, rounds: int) -> dict[str, float]:
    """`limit` is the allowed norm, as a multiple of the gradients' own."""
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters]).item()

    def call(clip: Callable[..., torch.Tensor]) -> None:
        nonlocal norm
        norm = clip(parameters, norm * limit).item() * min(limit, 1)

    calls = {name: partial(call, clip) for name, clip in CONTENDERS.items()}
    seconds = timing.medians(calls, rounds, seconds=0.02)
    milliseconds = {name: round(1000 * each, 2) for name, each in seconds.items()}
    return {**milliseconds, "ratio": round(seconds["dpl"] / seconds["torch"], 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    dpl.init()
    model = nn.ModuleList([nn.LSTM(1024, 1024), nn.LSTM(256, 256), nn.Linear(100, 10000)])
    parameters, results = list(model.parameters()), []
    for threads in options.threads:
        torch.set_num_threads(threads)
        for case, limit in ("over", 0.99), ("under", 2):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            figures = measure(parameters, limit, options.rounds)
            results.append({"threads": threads, "limit": case, **figures})
    timing.publish({"benchmark": "clipping", "results": results})


if __name__ == "__main__":
    main()
