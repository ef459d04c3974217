"""The ranks' side of `dpl-run --check`: says what each one found, then tries every backend."""

import os
import socket
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import dpl
from dpl.comm import _native, cuda, nccl_library, placement
from dpl.comm.errors import list_sides
from dpl.comm.job import this_job
from dpl_launcher.hardware import visible_gpus

_ROWS_PER_RANK = 4
_WIDTH = 512  # enough for several buckets
_MAX_NORM = 0.01


class Trial(NamedTuple):
    backend: str
    on_gpu: bool
    title: str


def main() -> int:
    dpl.init("mpi")  # which needs the least
    seat = placement.find_seat(this_job(), wants_nccl=True)
    seats, findings = zip(*dpl.allgather_object((seat, _findings(seat))), strict=True)
    unused = dpl.allgather_object(_unused_gpus(seat))
    for topic in findings[0]:
        _say(f"{topic}:\n{list_sides({rank: each[topic] for rank, each in enumerate(findings)})}")
    dpl.shutdown()

    problems = []
    if any(unused):
        problems.append(list_sides({rank: text for rank, text in enumerate(unused) if text}))
    obstacle = placement.obstacle_to_nccl(seats)
    on_gpus = all(seat.uuid for seat in seats)
    if obstacle and any(seat.uuid for seat in seats):
        problems.append(f"  Without NCCL, GPU tensors take a slow way:\n{obstacle}")
    _say("Backends (an all-reduce, the other collectives, and clipped steps against one process):")
    for trial in _trials(len(seats), on_gpus, obstacle is None):
        problem = _try(trial)
        _say(f"  {trial.title}: {'FAILED' if problem else 'passed'}")
        problems += [f"  {trial.title}: {problem}"] if problem else []
    if len(seats) == 1:
        _say("One rank sends nothing, so this check is partial. Add -np 2 or more.")
    _say("\n".join(["Problems:", *problems]) if problems else "All is well.")
    return int(bool(problems) and this_job().rank == 0)


def _say(text: str) -> None:
    if this_job().rank == 0:
        print(text, flush=True)


def _findings(seat: placement.Seat) -> dict[str, str]:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    threads = torch.get_num_threads()
    found = {
        "Host": socket.gethostname(),
        "torch": f"{torch.__version__}, built {build}, {threads} thread{'s' * (threads > 1)}",
        "Vector instructions": (
            f"{_native.instruction_set()} (available: {', '.join(_native.instruction_sets())})"
        ),
        "GPU": f"none: {_why_no_gpu()}",
        "CuPy and NCCL": "not needed without a GPU",
    }
    if seat.number is not None:
        name = cuda.api.get_device_properties(seat.number).name
        why = (
            "the only one that it sees"
            if seat.visible == 1
            else f"of {seat.visible}, by local rank"
        )
        found["GPU"] = f"number {seat.number} ({why}), {name}, {seat.uuid}"
        found["CuPy and NCCL"] = seat.problem or nccl_library.describe()
    return found


def _why_no_gpu() -> str:
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
        return "hidden by --cpu or an empty CUDA_VISIBLE_DEVICES"
    return "CUDA finds no device or driver" if torch.version.cuda else "torch is built without CUDA"


def _unused_gpus(seat: placement.Seat) -> str:
    if seat.uuid or not visible_gpus(os.environ):
        return ""
    return (
        f"the host has GPUs, but {_why_no_gpu()}. Install a torch whose CUDA version the driver "
        "supports (see nvidia-smi), or add --cpu."
    )


def _trials(size: int, on_gpus: bool, has_nccl: bool) -> Iterator[Trial]:
    spread = len(set(this_job().hosts)) > 1
    yield Trial("shm", False, "CPU, shared memory" + " within hosts and MPI between them" * spread)
    if size > 1:
        yield Trial("mpi", False, "CPU, MPI")
    if on_gpus:
        yield Trial("mpi", True, "GPU, through host memory")
    if on_gpus and has_nccl:
        yield Trial("nccl", True, "GPU, NCCL")


def _try(trial: Trial) -> str:
    """What went wrong, on any rank. An error that leaves the ranks out of step ends the job."""
    try:
        dpl.init(trial.backend)
    except dpl.DplError as error:
        return str(error)
    device = dpl.device() if trial.on_gpu else torch.device("cpu")
    # Compared only at the end, so that no rank leaves the others waiting.
    results = [*_collectives(device), *_clipped_steps(device)]
    wrong = [name for name, actual, expected in results if not _close(actual, expected)]
    sides = {rank: ", ".join(each) for rank, each in enumerate(dpl.allgather_object(wrong)) if each}
    dpl.shutdown()
    if not sides:
        return ""
    remedy = "NCCL_DEBUG=INFO and DPL_BACKEND=mpi" if trial.backend == "nccl" else "--mpi bundled"
    return f"wrong results. Try {remedy}, and please report this.\n{list_sides(sides)}"


def _close(actual: Tensor, expected: Tensor) -> bool:
    same_shape = actual.shape == expected.shape
    return same_shape and torch.allclose(actual.cpu(), expected, rtol=1e-7, atol=1e-10)


def _collectives(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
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


def _clipped_steps(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Two, since only the second sends buckets while backward goes on."""

    def build() -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH)
        ).double()

    plain, model = build(), build().to(device)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    wrapped: Any = dpl.DistributedOptimizer(optimizer, model, max_grad_norm=_MAX_NORM)
    for batch in torch.randn(2, dpl.size(), _ROWS_PER_RANK, _WIDTH, dtype=torch.float64):
        for each, rows in ((plain, batch), (model, batch[dpl.rank()].to(device))):
            each.zero_grad()
            each(rows).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), _MAX_NORM)
        plain_optimizer.step()
        wrapped.step()
    yield "the gradient norm", wrapped.grad_norm, norm
    joined = nn.utils.parameters_to_vector
    yield "the weights after clipped steps", joined(model.parameters()), joined(plain.parameters())


if __name__ == "__main__":
    sys.exit(main())
