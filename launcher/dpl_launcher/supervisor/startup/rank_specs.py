"""Builds what each agent is told: first how to prepare its rank, then how to start it."""

import itertools
import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc.wire import Link
from dpl_launcher.options.settings import Program
from dpl_launcher.plan import gpu_sharing, network
from dpl_launcher.plan.affinity import divide_cores
from dpl_launcher.plan.environment import split_environment
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.mpi.library import Mpi
from dpl_launcher.supervisor.rank_state import RankState

RankSpec = dict[str, Any]

# Ranks notice a cut link first, and their report says more than a broken connection does.
_SILENCE_MARGIN = 5

# glibc maps each large block afresh and unmaps it when freed, so a rank that trains on the CPU
# would fault in all its gradients and activations again at every step.
_KEEP_HEAP = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 4 << 30}


class Agreement(NamedTuple):
    """What is settled for all hosts once they have answered."""

    master_addr: str
    master_port: int
    sharing: bool  # of GPUs: for all hosts or none, since NCCL's ranks must agree on the network


def silence_limit(job: Job) -> float:
    return job.settings.stall_timeout and job.settings.stall_timeout + _SILENCE_MARGIN


def prepare_specs(job: Job, mpi: Mpi | None, restart_count: int) -> list[RankSpec]:
    settings = job.settings
    inherited, defaults, at_home = split_environment(job, os.environ)
    defaults["PYTHONUNBUFFERED"] = "1"  # or a kill would lose what the rank has printed
    own_folder = os.path.dirname(sys.executable)
    is_environment = sys.prefix != sys.base_prefix or os.path.isdir(f"{sys.prefix}/conda-meta")
    if is_environment and own_folder not in os.get_exec_path():
        inherited["PATH"] = os.pathsep.join([own_folder, *os.get_exec_path()])
    # Sets of strings then have one order on all ranks, and again after a restart or a resume.
    inherited["PYTHONHASHSEED"] = inherited.get("PYTHONHASHSEED") or "0"
    if mpi:
        inherited["MPI4PY_LIBMPI"] = mpi.library
    inherited |= {
        env_vars.SAVE_TIMEOUT: f"{settings.save_timeout:g}",
        env_vars.STALL_TIMEOUT: f"{settings.stall_timeout:g}",
        env_vars.STALL_WARNING: f"{settings.stall_warning:g}",
        env_vars.RESTART_COUNT: str(restart_count),
        env_vars.KEEPS_COMMITS: "1" if settings.max_restarts else "",
        env_vars.LAST_COMMIT: "",  # the agent of rank 0 may have one
        # By the first of these, Lightning knows to take its rank from RANK rather than from Slurm.
        "TORCHELASTIC_RUN_ID": settings.run_id or f"dpl-{job.token:016x}",
        "TORCHELASTIC_RESTART_COUNT": str(restart_count),
        "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
    }

    def spec(program: Program) -> RankSpec:
        folder = program.folder or settings.programs[0].folder or os.getcwd()
        return {
            "argv": program.argv,
            "folder": folder,
            "environment": inherited | {"PWD": folder} | settings.environment | program.environment,
            "defaults": defaults,
            "home": socket.gethostname(),
            "at_home": at_home,
            "interfaces": settings.interfaces,
            "mpi": mpi and mpi.family,
            "library": mpi.library if mpi else "",
            "size": job.size,
            "silence_limit": silence_limit(job),
        }

    shared = {id(program): spec(program) for program in settings.programs}
    places = ((rank, ranks) for _, ranks in job.blocks for rank in ranks)
    return [
        shared[id(program)] | {"survey": rank == ranks[0], "local_size": len(ranks)}
        for (rank, ranks), program in zip(places, job.programs_by_rank(), strict=True)
    ]


def agree(job: Job, ranks: Sequence[RankState]) -> Agreement:
    """Settles what depends on all hosts' hardware, and refuses ranks that would lack a GPU."""
    sharing = False
    for block in job.blocks:
        first, count = ranks[block.ranks[0]], len(block.ranks)
        gpus = len(_gpus(job, first))
        sharing |= job.settings.share_gpus and count > gpus
        if 0 < gpus < count and not sharing:
            raise LaunchError(
                f"{count} ranks on {first.host}, but only {gpus} GPU{'s' * (gpus > 1)} for them. "
                "Start fewer, add --cpu to train on CPUs, or add --share-gpus for a slow test"
            )
    address = job.node.master_addr if job.node else _address_of_rank_0(ranks)
    return Agreement(address, (ranks[0].ready or {})["free_port"], sharing)


def start_specs(job: Job, ranks: Sequence[RankState], agreement: Agreement) -> Iterator[RankSpec]:
    """Yields each own rank's CPUs and variables, from the hardware that its host has reported."""
    settings = job.settings
    master = {"MASTER_ADDR": agreement.master_addr, "MASTER_PORT": agreement.master_port}
    own_variables = os.environ | settings.environment
    own_threads = own_variables.get("OMP_NUM_THREADS", "")
    sizes = [len(block.ranks) for block in job.blocks]
    cross_sizes = Counter(itertools.chain.from_iterable(map(range, sizes)))
    cross_ranks: Counter[int] = Counter()  # the hosts so far that have each local rank
    steering = iter(_steering(job, ranks, agreement))
    for index, block in enumerate(job.blocks):
        first = ranks[block.ranks[0]]
        cross_ranks.update(range(sizes[index]))
        if first.number not in job.own_ranks:
            continue
        cards = next(steering)
        count, survey, gpus = sizes[index], first.ready or {}, _gpus(job, first)
        near_cpus = list(itertools.islice(itertools.cycle(gpus), count))
        shares = divide_cores(
            survey["cores"], count, near_cpus, survey["quota"], settings.cores_per_rank
        )
        for local_rank, (rank, share) in enumerate(zip(block.ranks, shares, strict=True)):
            defaults = master | cards | {"OMP_NUM_THREADS": share.threads}
            if count > sum(map(len, survey["cores"])):
                defaults["OMPI_MCA_mpi_yield_when_idle"] = 1
            if settings.keep_heap and not gpus:
                defaults |= _KEEP_HEAP
            position = {
                "RANK": rank,
                "WORLD_SIZE": job.size,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": count,
                "GROUP_RANK": index,
                "GROUP_WORLD_SIZE": len(job.blocks),
                "ROLE_NAME": "default",
                "ROLE_RANK": rank,
                "ROLE_WORLD_SIZE": job.size,
                "HOROVOD_RANK": rank,
                "HOROVOD_SIZE": job.size,
                "HOROVOD_LOCAL_RANK": local_rank,
                "HOROVOD_LOCAL_SIZE": count,
                "HOROVOD_CROSS_RANK": cross_ranks[local_rank] - 1,
                "HOROVOD_CROSS_SIZE": cross_sizes[local_rank],
                "HOROVOD_HOSTNAME": block.host,
                env_vars.NETWORK: json.dumps(cards),
            }
            if job.node:  # the port that the user gave is dpl-run's own
                position |= master
            if agreement.sharing:
                defaults |= gpu_sharing.defaults(own_variables)
                position |= gpu_sharing.required(rank)
            threads_fit = not own_threads.isdigit() or int(own_threads) <= len(share.cpus)
            yield {
                "cpus": share.cpus if settings.pin and threads_fit else [],
                "defaults": {name: str(value) for name, value in defaults.items()},
                "environment": {name: str(value) for name, value in position.items()},
                "reads_stdin": rank == settings.stdin_rank,
            }


def _steering(job: Job, ranks: Sequence[RankState], agreement: Agreement) -> list[dict[str, str]]:
    """Returns the variables that choose the network cards, for each host of this dpl-run."""
    firsts = (block.ranks[0] for block in job.blocks)
    surveys = [ranks[first].ready or {} for first in firsts if first in job.own_ranks]
    if len(job.blocks) == 1:
        return [network.on_one_host(surveys[0]["rdma_ports"])]
    return network.between_hosts(surveys, agreement.master_addr)


def _gpus(job: Job, first: RankState) -> list[list[int]]:
    """Returns the CPUs next to each GPU of a host, unless the programs choose their own GPUs."""
    own_masks = any("CUDA_VISIBLE_DEVICES" in each.environment for each in job.settings.programs)
    return [] if own_masks else (first.ready or {})["gpus"]


def _address_of_rank_0(ranks: Sequence[RankState]) -> str:
    """Returns an address of rank 0 that is known to be routed.

    Its host's name may resolve to loopback.
    """
    first, last = ranks[0].link, ranks[-1].link
    if ranks[0].host == ranks[-1].host or not (isinstance(first, Link) and isinstance(last, Link)):
        return "127.0.0.1"
    is_here = ranks[0].host == socket.gethostname()
    address = last.socket.getsockname() if is_here else first.socket.getpeername()
    return str(address[0]).removeprefix("::ffff:")
