"""Measures `pass_cost` for dpl.MicrobatchLoader: the fixed cost of a pass, in tokens.

    dpl-run -np 1 pass_cost.py

It times forward and backward of a transformer with GPT-2's width and depth, on one sequence and on
ever more. The line through the first time and the last gives the cost of a pass and of a token.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import timing
import torch
import workloads
from torch import nn

import dpl
from dpl.train.microbatches.plan import cost_of

LENGTH = 128
GROWTH = 4  # once a pass takes so many times as long as the smallest, its tokens dominate


def one_pass(model: nn.Module, vocabulary: int, half: torch.dtype | None, rows: int) -> None:
    tokens = torch.randint(vocabulary, [rows, LENGTH], device=dpl.device())
    with torch.autocast(dpl.device().type, half, enabled=half is not None):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()


def pass_cost(seconds_for: Callable[[int], float], growth: float) -> float:
    """`seconds_for` times a pass over so many sequences, until that has grown by `growth`."""
    rows, first = 1, seconds_for(1)
    last = first
    while last < growth * first:
        try:
            rows, last = 2 * rows, seconds_for(2 * rows)
        except torch.OutOfMemoryError:
            if last <= first:
                raise
            break
    per_row = (last - first) / (rows - 1)
    return max(0, first / per_row - 1) * float(cost_of(np.array([LENGTH]))[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only to try this script")
    tiny = parser.parse_args().tiny
    vocabulary, width, depth, growth = (64, 16, 1, 1.1) if tiny else (8192, 768, 12, GROWTH)
    dpl.init()
    with dpl.device():
        model = workloads.transformer(vocabulary, width, depth=depth).model
    halves: dict[str, torch.dtype | None] = {"float32": None}
    if dpl.device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        halves |= {"bfloat16": torch.bfloat16} if native else {"float16": torch.float16}

    def seconds_for(half: torch.dtype | None, rows: int) -> float:
        work = partial(one_pass, model, vocabulary, half, rows)
        return timing.medians({"pass": work}, rounds=3, seconds=0.05)["pass"]

    costs = {name: pass_cost(partial(seconds_for, half), growth) for name, half in halves.items()}
    timing.publish({"costs": costs, "parameters": sum(p.numel() for p in model.parameters())})
    # Autograd's GPU thread takes the GIL once more after backward() has returned. If Python is
    # already exiting by then, torch aborts the process.
    time.sleep(0.1)


if __name__ == "__main__":
    main()
