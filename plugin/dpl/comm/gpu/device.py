"""Holds a rank's GPU from init() to shutdown(), and chooses the backend for its tensors."""

from collections.abc import Sequence
from functools import cache

import torch

from dpl.comm import cuda
from dpl.comm.backends.base import Backend, HostBackend
from dpl.comm.engine.failure_detector import FailureDetector
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.gpu import placement
from dpl.comm.gpu.launch_order import NcclLaunchOrder
from dpl.comm.gpu.nccl import NcclBackend
from dpl.comm.gpu.placement import GpuInfo
from dpl.comm.gpu.staged import StagedBackend
from dpl.comm.gpu.watchdog import NcclWatchdog
from dpl.comm.job import JobInfo
from dpl.comm.warn import warn
from dpl.errors import DplError


class RankGpu:
    def __init__(self, number: int, uses_nccl: bool, detector: FailureDetector) -> None:
        self.device = torch.device(cuda.DEVICE_TYPE, number)
        cuda.api.set_device(self.device)
        self.watchdog = NcclWatchdog(self.device, detector) if uses_nccl else None
        self.launch_order = NcclLaunchOrder()

    def backend(self, host: HostBackend, scheduler: GroupScheduler) -> Backend:
        if self.watchdog is None:
            return StagedBackend(host)
        return NcclBackend(host, scheduler, self.device, self.launch_order, self.watchdog)


def wants_nccl(choice: str, job: JobInfo) -> bool:
    return choice == "nccl" or (choice == "auto" and job.size > 1)


def take_gpu(
    infos: Sequence[GpuInfo], choice: str, job: JobInfo, detector: FailureDetector
) -> RankGpu | None:
    """Selects this rank's GPU, if it has one. All ranks decide alike, from all ranks' `infos`."""
    placement.refuse_sharing(infos, job)
    if idle := placement.idle_gpus(infos, job):
        _warn_once(idle, job.rank == 0)
    uses_nccl = wants_nccl(choice, job)
    if uses_nccl and (obstacle := placement.obstacle_to_nccl(infos)):
        if choice == "nccl":
            raise DplError(f"the backend 'nccl' is not available:\n{obstacle}")
        uses_nccl = False
        if any(info.uuid for info in infos):
            text = "without NCCL, GPU tensors go through host memory, which is slower:"
            warn(f"{text}\n{obstacle}", job.rank == 0)
    number = infos[job.rank].number
    return None if number is None else RankGpu(number, uses_nccl, detector)


@cache  # a script may call init() again
def _warn_once(text: str, speaks: bool) -> None:
    warn(text, speaks)
