"""dpl's own seconds per step, and its bytes per rank, as a model grows tenfold.

    dpl-run -np 2 scaling.py

The model has no arithmetic of its own, so the time is all hooks, reducing, clipping and the update.
The bytes are those of the optimizer's state, and of the Python objects that wrapping it added.
"""

import statistics
import time
import tracemalloc

import timing
import torch
from torch import nn

import dpl

MODELS = {
    "base": (400, 4096),
    "10x parameters": (400, 40_960),
    "10x tensors": (4000, 4096),
}


def measure(tensors: int, length: int, shard: bool) -> dict[str, float]:
    model = nn.ParameterList(torch.randn(length) for _ in range(tensors))
    parameters = list(model)
    gradients = [torch.randn(length) for _ in parameters]
    tracemalloc.start()
    optimizer = torch.optim.AdamW(parameters)
    dpl.DistributedOptimizer(optimizer, model, max_grad_norm=1.0, shard=shard)

    def step() -> float:
        optimizer.zero_grad()
        dpl.barrier()
        start = time.perf_counter()
        torch.autograd.backward(parameters, gradients)
        optimizer.step()
        return time.perf_counter() - start

    step()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    state = sum(t.nbytes for each in optimizer.state.values() for t in each.values())
    return {"seconds": statistics.median(step() for _ in range(9)), "state": state, "python": held}


def main() -> None:
    dpl.init()
    measure(10, 10, shard=True)  # pays for torch's lazy imports
    timing.publish(
        {
            system: {name: measure(*shape, system == "dpl-shard") for name, shape in MODELS.items()}
            for system in ("dpl", "dpl-shard")
        }
    )


if __name__ == "__main__":
    main()
