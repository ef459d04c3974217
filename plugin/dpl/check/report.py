"""Says what each rank has found, then runs the trials, and lists the problems."""

import socket
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

import dpl
from dpl import _torch
from dpl.check import checkpoints
from dpl.check.backends import try_backend
from dpl.check.torch_distributed import try_torch_distributed
from dpl.check.trial import Trial, attempt, from_all_ranks
from dpl.comm import _native, cuda
from dpl.comm.backends.connect import NETWORKS
from dpl.comm.gpu import nccl_library, placement
from dpl.comm.job import this_job
from dpl.errors import list_sides


def main() -> int:
    warnings.filterwarnings("ignore", "GPUs stay idle")  # it is among the problems
    dpl.init(this_job().network)  # which needs the least
    info = placement.probe_gpu(this_job(), wants_nccl=True)
    infos, findings = zip(*from_all_ranks((info, _findings(info))), strict=True)
    for topic in findings[0]:
        _say(f"{topic}:\n{list_sides({rank: each[topic] for rank, each in enumerate(findings)})}")
    for note in _notes(infos, any(from_all_ranks(_torch.is_newer_than_tested()))):
        _say(f"Note: {note}")
    folder = checkpoints.choose_folder()
    dpl.shutdown()

    problems = []
    if idle := placement.idle_gpus(infos, this_job()):
        problems.append(f"  {idle}")
    obstacle = placement.obstacle_to_nccl(infos)
    on_gpus = all(info.uuid for info in infos)
    if obstacle and any(info.uuid for info in infos):
        problems.append(f"  Without NCCL, GPU tensors take a slow way:\n{obstacle}")
    backends = list(_backends(len(infos), on_gpus, obstacle is None))
    _say("Backends (the collectives, clipped steps against one process, and a forked worker):")
    problems += _problems_of(backends)
    usual = backends[-1] if on_gpus else backends[0]  # as dpl.init() chooses
    _say(f"DDP, and resuming from a checkpoint, against one process ({usual.title}):")
    with checkpoints.removing(folder):
        problems += _problems_of(_interfaces(usual, folder))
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


def _backends(size: int, on_gpus: bool, has_nccl: bool) -> Iterator[Trial]:
    spread = len(set(this_job().hosts)) > 1
    network = this_job().network
    between = f" within hosts and {NETWORKS[network]} between them" * spread
    yield Trial(f"CPU, shared memory{between}", "shm", False, try_backend)
    if size > 1:
        yield Trial(f"CPU, {NETWORKS[network]}", network, False, try_backend)
    if on_gpus:
        yield Trial("GPU, through host memory", network, True, try_backend)
    if on_gpus and has_nccl:
        yield Trial("GPU, NCCL", "nccl", True, try_backend)


def _interfaces(on: Trial, folder: Path) -> list[Trial]:
    return [
        on._replace(title="torch.distributed", run=try_torch_distributed),
        on._replace(title="dpl.save and dpl.load", run=partial(checkpoints.try_file, folder)),
        on._replace(title="Checkpointer", run=partial(checkpoints.try_checkpointer, folder)),
    ]


def _problems_of(trials: Sequence[Trial]) -> list[str]:
    problems = []
    for trial in trials:
        status, problem = attempt(trial)
        _say(f"  {trial.title}: {status}")
        problems += [f"  {trial.title}: {problem}"] if problem else []
    return problems
