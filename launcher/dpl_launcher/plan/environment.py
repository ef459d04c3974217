"""Sorts dpl-run's variables by how far they hold: for the job, or for this host alone."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.mpi.rank_variables import hide_launch

GPU_MASKS = (
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
)
# These describe one host's devices, name, login session or part of an allocation.
_OF_ONE_HOST = {
    *GPU_MASKS,
    *("CUDA_VISIBLE_DEVICES_ORIG", "NCCL_HOSTID", "HOSTNAME", "HOST"),
    *("DISPLAY", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "XDG_SESSION_ID"),
    *("SLURMD_NODENAME", "SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"),
    *("SLURM_TASK_PID", "SLURM_TOPOLOGY_ADDR", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "PBS_NODENUM", "PBS_TASKNUM", "PBS_VNODENUM"),
    *("LSB_BIND_CPU_LIST", "LSB_BIND_MEM_LIST", "SGE_BINDING", "SGE_HGR_gpu"),
}
# These may hold for the job, but the value that a rank's own host has beats dpl-run's.
_HOSTS_OWN_FIRST = (
    *("TMPDIR", "SSH_", "XDG_", "KRB5CCNAME"),
    *("SLURM", "PBS_", "LSB_", "SGE_", "OMPI_", "PMIX_", "PRTE_"),
)
# What mpiexec, its daemons, a batch scheduler's commands and Python need in order to start.
_FOR_DAEMONS = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TMPDIR|TZ|LANG|LANGUAGE|SSH_AUTH_SOCK|KRB5CCNAME|GLIBC_TUNABLES"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|PYCACHEPREFIX|DONTWRITEBYTECODE|UTF8)"
    r"|(LC|LD|DYLD|HWLOC|HYDRA|I_MPI|MPIEXEC|MPIR_CVAR|OMPI|OPAL|PMIX|PRTE)_.*"
    r"|SLURM(?!_JWT).*|(SRUN|PBS|LSB|LSF|LS|EGO|SGE|PE)_.*|JOB_ID|ARC|TMP"
)


class Environment(NamedTuple):
    everywhere: dict[str, str]
    defaults: dict[str, str]
    at_home: dict[str, str]  # defaults for the ranks on dpl-run's own host


def split_environment(job: Job, environ: Mapping[str, str]) -> Environment:
    result = Environment({}, {}, {})
    for name, value in inheritable(environ).items():
        if _stays_at_home(job, name, value):
            result.at_home[name] = value
        elif name.startswith(_HOSTS_OWN_FIRST):
            result.defaults[name] = value
        else:
            result.everywhere[name] = value
    return result


def for_daemons(job: Job, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns what mpiexec may have, since it sends its variables to all hosts, in clear."""
    own = inheritable(environ)
    if job.is_local:
        return own
    return {n: v for n, v in own.items() if _FOR_DAEMONS.fullmatch(n) and n not in _OF_ONE_HOST}


def inheritable(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables without those that belong to dpl-run or to a job around it."""
    result = dict(environ)
    hide_launch(result)
    for name in (env_vars.JOB_SECRET, env_vars.SECRET):
        result.pop(name, None)
    for name, value in json.loads(result.pop(env_vars.NETWORK, "{}")).items():
        if result.get(name) == value:
            del result[name]
    return result


def notes(job: Job, environ: Mapping[str, str]) -> list[str]:
    """Tells of a GPU mask that the user may have meant for all hosts."""
    if job.is_local or job.scheduler:
        return []
    given = job.settings.environment | job.settings.program.environment
    name = GPU_MASKS[0]
    if not environ.get(name) or name in given:
        return []
    return [f"{name} holds on this host alone; `-x {name}` sets it on all"]


def _stays_at_home(job: Job, name: str, value: str) -> bool:
    hides_all_gpus = name in GPU_MASKS and not value and not job.scheduler  # true of any host
    return name in _OF_ONE_HOST and not hides_all_gpus
