"""Tries a backend: the collectives, clipped steps against one process, and a forked worker."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import dpl
from dpl.check import workload
from dpl.check.trial import Comparison

_MAX_NORM = 0.01
_WORKER_SECONDS = 60


def try_backend(device: torch.device) -> Iterator[Comparison]:
    yield from _collectives(device)
    yield from _clipped_steps(device)


def _collectives(device: torch.device) -> Iterator[Comparison]:
    rank, size = dpl.rank(), dpl.size()
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-3, 4, (size, 8 * size + 1), generator=generator).float()

    def own(dtype: torch.dtype = torch.float32) -> Tensor:
        return values[rank].to(device, dtype, copy=True)

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        yield f"allreduce of {dtype}", dpl.allreduce(own(dtype)), values.sum(0).to(dtype)
    yield "broadcast", dpl.broadcast(own(), size - 1), values[-1]
    yield "allgather", dpl.allgather(own()), values.flatten()
    yield "reduce_scatter", dpl.reduce_scatter(own()), values.sum(0).tensor_split(size)[rank]
    yield "alltoall", dpl.alltoall(own()), values.tensor_split(size, dim=1)[rank].flatten()


def _clipped_steps(device: torch.device) -> Iterator[Comparison]:
    """The second sends buckets while backward goes on, and the third comes after a fork."""
    plain, model = workload.build_model(), workload.build_model().to(device)
    plain_optimizer, optimizer = workload.build_optimizer(plain), workload.build_optimizer(model)
    wrapped: Any = dpl.DistributedOptimizer(optimizer, model, max_grad_norm=_MAX_NORM)
    for number, batch in enumerate(workload.batches(3)):
        if number == 2:
            yield _forked_worker()
        workload.backward(plain, batch)
        workload.backward(model, batch[dpl.rank()].to(device))
        norm = nn.utils.clip_grad_norm_(plain.parameters(), _MAX_NORM)
        plain_optimizer.step()
        wrapped.step()
    yield "the gradient norm", wrapped.grad_norm, norm
    yield "the weights after clipped steps", workload.weights(model), workload.weights(plain)


def _forked_worker() -> Comparison:
    """A forked child inherits the rank's GPU objects, and dies if it frees one."""
    name, samples = "the batch of a forked loader worker", torch.arange(dpl.size())
    loader = dpl.DataLoader(
        TensorDataset(samples),
        len(samples),
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: gc.collect(),
        timeout=_WORKER_SECONDS,
    )
    try:
        ((share,),) = loader
    except RuntimeError as error:
        name, share = f"{name} ({str(error).splitlines()[0].strip()})", samples[:0]
    return name, share, samples[dpl.rank(), None]
