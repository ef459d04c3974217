"""The ranks' side of `dpl-run --check`: says what each one found, then tries every backend."""

import gc
import socket
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import dpl
from dpl import _torch
from dpl.comm import _native, cuda
from dpl.comm.backends.connect import NETWORKS
from dpl.comm.gpu import nccl_library, placement
from dpl.comm.job import this_job
from dpl.errors import list_sides

_ROWS_PER_RANK = 4
_WIDTH = 512  # enough for several buckets
_MAX_NORM = 0.01
_WORKER_SECONDS = 60


class Trial(NamedTuple):
    backend: str
    on_gpu: bool
    title: str


def main() -> int:
    warnings.filterwarnings("ignore", "dpl: GPUs stay idle")  # it is among the problems
    dpl.init(this_job().network)  # which needs the least
    info = placement.probe_gpu(this_job(), wants_nccl=True)
    infos, findings = zip(*dpl.allgather_object((info, _findings(info))), strict=True)
    for topic in findings[0]:
        _say(f"{topic}:\n{list_sides({rank: each[topic] for rank, each in enumerate(findings)})}")
    for note in _notes(infos, any(dpl.allgather_object(_torch.is_newer_than_tested()))):
        _say(f"Note: {note}")
    dpl.shutdown()

    problems = []
    if idle := placement.idle_gpus(infos, this_job()):
        problems.append(f"  {idle}")
    obstacle = placement.obstacle_to_nccl(infos)
    on_gpus = all(info.uuid for info in infos)
    if obstacle and any(info.uuid for info in infos):
        problems.append(f"  Without NCCL, GPU tensors take a slow way:\n{obstacle}")
    _say("Backends (the collectives, clipped steps against one process, and a forked worker):")
    for trial in _trials(len(infos), on_gpus, obstacle is None):
        problem = _try(trial)
        _say(f"  {trial.title}: {'FAILED' if problem else 'passed'}")
        problems += [f"  {trial.title}: {problem}"] if problem else []
    if len(infos) == 1:
        more = "--share-gpus" if info.visible == 1 else "-np 2 or more"
        _say(f"One rank sends nothing, so this check is partial. Add {more}.")
    _say("\n".join(["Problems:", *problems]) if problems else "All is well.")
    return int(bool(problems) and this_job().rank == 0)


def _say(text: str) -> None:
    if this_job().rank == 0:
        print(text, flush=True)


def _findings(info: placement.GpuInfo) -> dict[str, str]:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    threads = torch.get_num_threads()
    found = {
        "Host": socket.gethostname(),
        "torch": f"{torch.__version__}, built {build}, {threads} thread{'s' * (threads > 1)}",
        "Vector instructions": (
            f"{_native.instruction_set()} (available: {', '.join(_native.instruction_sets())})"
        ),
        "GPU": f"none: {placement.why_no_gpu()}",
        "CuPy and NCCL": "not needed without a GPU",
    }
    if info.number is not None:
        name = cuda.api.get_device_properties(info.number).name
        why = (
            "the only one that it sees"
            if info.visible == 1
            else f"of {info.visible}, by local rank"
        )
        found["GPU"] = f"number {info.number} ({why}), {name}, {info.uuid}"
        found["CuPy and NCCL"] = info.problem or nccl_library.describe()
    return found


def _notes(infos: Sequence[placement.GpuInfo], newer_torch: bool) -> Iterator[str]:
    """Said before the trials, since they may explain why one does not end."""
    if newer_torch:
        newest = ".".join(map(str, _torch.NEWEST_TESTED))
        yield f"torch is newer than any that dpl was tested with (up to {newest})"
    if placement.is_walled_off(infos, this_job()):
        yield (
            "ranks of one host see only their own GPU, as under srun --gpus-per-task=1. NCCL's "
            "peer-to-peer transfers can fail that way: ask for --gpus-per-node instead"
        )


def _trials(size: int, on_gpus: bool, has_nccl: bool) -> Iterator[Trial]:
    spread = len(set(this_job().hosts)) > 1
    network = this_job().network
    between = f" within hosts and {NETWORKS[network]} between them" * spread
    yield Trial("shm", False, f"CPU, shared memory{between}")
    if size > 1:
        yield Trial(network, False, f"CPU, {NETWORKS[network]}")
    if on_gpus:
        yield Trial(network, True, "GPU, through host memory")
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
    """The second sends buckets while backward goes on, and the third comes after a fork."""

    def build() -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH)
        ).double()

    plain, model = build(), build().to(device)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    wrapped: Any = dpl.DistributedOptimizer(optimizer, model, max_grad_norm=_MAX_NORM)
    batches = torch.randn(3, dpl.size(), _ROWS_PER_RANK, _WIDTH, dtype=torch.float64)
    for number, batch in enumerate(batches):
        if number == 2:
            yield _forked_worker()
        for each, rows in ((plain, batch), (model, batch[dpl.rank()].to(device))):
            each.zero_grad()
            each(rows).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), _MAX_NORM)
        plain_optimizer.step()
        wrapped.step()
    yield "the gradient norm", wrapped.grad_norm, norm
    joined = nn.utils.parameters_to_vector
    yield "the weights after clipped steps", joined(model.parameters()), joined(plain.parameters())


def _forked_worker() -> tuple[str, Tensor, Tensor]:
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


if __name__ == "__main__":
    sys.exit(main())
