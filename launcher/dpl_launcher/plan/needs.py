"""Refuses a job that the limits of dpl-run's own host cannot hold, before anything is started."""

from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import limits
from dpl_launcher.runtime.hosts import is_local

_OWN_DESCRIPTORS = 20
_PROCESSES_PER_RANK = 3  # shim, agent and rank


def check_limits(job: Job) -> None:
    hosts, files = len(job.blocks), 2 if job.settings.output_folder else 0
    own = _OWN_DESCRIPTORS + len(job.own_ranks) * (1 + files) + hosts
    if job.node:
        limits.require_descriptors(own)
        limits.require_processes(_PROCESSES_PER_RANK * len(job.own_ranks))
        return
    here = sum(len(ranks) for host, ranks in job.blocks if is_local(host))
    # mpiexec holds as many for each host as its daemon does for each rank.
    limits.require_descriptors(max(own, limits.daemons_descriptors(max(hosts, here))))
    limits.require_processes(2 + hosts + _PROCESSES_PER_RANK * here)  # guard, mpiexec and daemons
