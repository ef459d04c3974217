"""Runs `dpl-run --check`: says how ranks will be started, then runs dpl's test program on them."""

import os

from dpl_launcher.errors import LaunchError
from dpl_launcher.mpiexec.command import build_command
from dpl_launcher.options.settings import Settings
from dpl_launcher.plan.job import plan_job
from dpl_launcher.runtime import hardware
from dpl_launcher.runtime.mpi.library import choose_mpi
from dpl_launcher.runtime.wording import format_ranges
from dpl_launcher.supervisor.restarts import run_job

_STALL_SECONDS = 120


def run_check(settings: Settings) -> int:
    if len(settings.programs) > 1 or settings.program.argv:
        raise LaunchError("--check takes no program: it runs its own")
    settings.program.argv = ["-m", "dpl.check"]
    settings.stdin_rank = None
    if settings.stall_timeout == Settings().stall_timeout:
        settings.stall_timeout = _STALL_SECONDS
    job = plan_job(settings)
    if job.node:
        print(job.node.describe(), flush=True)
        return run_job(job, None)
    asked = settings.program.count or settings.per_host
    has_room = settings.share_gpus or not hardware.visible_gpus(os.environ | settings.environment)
    if job.size == 1 and not asked and has_room:
        settings.program.count = 2  # one rank would send nothing
        job = plan_job(settings)
    if "SLURM_GPUS_PER_TASK" in os.environ:
        settings.notes.append(
            "--gpus-per-task can hide a host's other GPUs from a rank, and break NCCL's "
            "peer-to-peer transfers: ask Slurm for --gpus-per-node instead"
        )

    mpi = choose_mpi(os.environ, settings.mpi)
    command = build_command(job, mpi, "HOSTFILE")
    within = f", within the allocation of {job.scheduler}" if job.scheduler else ""
    lines = [
        f"MPI: {mpi.family}, {mpi.library} ({mpi.reason})",
        f"Launcher: {command.argv[0]}{within}",
        *(f"  {format_ranges(ranks)} on {host}" for host, ranks in job.blocks),
        *(f"Note: {note}" for note in dict.fromkeys(settings.notes + command.notes)),
    ]
    print("\n".join(lines), flush=True)
    return run_job(job, mpi)
