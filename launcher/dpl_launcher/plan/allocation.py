"""Reads the hosts that a batch scheduler gave to this job: Slurm, PBS, LSF or SGE."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.plan.hostfile import read_hostfile, read_lines
from dpl_launcher.runtime.hosts import Host, make_host, merge
from dpl_launcher.runtime.mpi.rank_variables import is_step_taken

_FIRST = "_HET_GROUP_0"
MAX_NODES = 1_000_000


class Allocation(NamedTuple):
    scheduler: str
    hosts: list[Host]
    slots_are_ranks: bool = False  # the user asked for that many tasks; otherwise they are cores
    components: int = 1  # of a heterogeneous job; `hosts` are the first one's


class Step(NamedTuple):
    """The tasks that one srun has started, of which this process is one."""

    tasks: int
    nodes: list[str]
    own_node: int
    number: int  # the same in all tasks, and differs between jobs and steps


def read_step(environ: Mapping[str, str]) -> Step | None:
    """Returns None unless srun has started several processes such as this one."""
    is_interactive = "SLURM_PTY_PORT" in environ  # `srun --pty` runs a shell on the first alone
    if environ.get("SLURM_STEP_NUM_TASKS", "1") == "1" or is_interactive or is_step_taken(environ):
        return None
    try:
        job, step = (int(environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        nodes = expand_nodelist(environ["SLURM_STEP_NODELIST"])
        tasks, own_node = int(environ["SLURM_STEP_NUM_TASKS"]), int(environ["SLURM_NODEID"])
    except (KeyError, ValueError) as error:
        raise LaunchError(f"cannot read the variables of srun's step: {error}") from None
    return Step(tasks, nodes, own_node, 7 * job + step)


def read_allocation(environ: Mapping[str, str]) -> Allocation | None:
    # In a heterogeneous job, salloc sets the variables of each component, and no plain ones.
    first = {name.removesuffix(_FIRST): environ[name] for name in environ if name.endswith(_FIRST)}
    environ = {**environ, **first}
    for scheduler, (variable, read) in _READERS.items():
        if environ.get(variable):
            try:
                hosts = merge(read(environ))
            except ValueError as error:
                raise LaunchError(f"cannot read the {scheduler} allocation: {error}") from None
            asked = "SLURM_NTASKS" in environ or "SLURM_NTASKS_PER_NODE" in environ
            if scheduler != "Slurm":
                return Allocation(scheduler, hosts)
            components = sum(name.startswith("SLURM_JOB_NODELIST_HET_GROUP_") for name in environ)
            return Allocation(scheduler, hosts, asked, components or 1)
    return None


def expand_nodelist(text: str) -> list[str]:
    """Expands a list such as `g[08-10],a[1-2]b[1,3]` into host names.

    They come in Slurm's order, which the task counts follow.
    """
    names: list[str] = []
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,])+", text):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_ranges(p) if index % 2 else [p] for index, p in enumerate(pieces)]
        _check_count(len(names) + math.prod(map(len, choices)))
        names += map("".join, itertools.product(*choices))
    return names


def _expand_ranges(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        _check_count(len(numbers) + int(last or first) + 1 - int(first))
        numbers += (str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_NODES:
        raise ValueError(f"it lists more than {MAX_NODES:,} nodes")


def _slurm(environ: Mapping[str, str]) -> list[Host]:
    names = expand_nodelist(environ["SLURM_JOB_NODELIST"])
    tasks = environ.get("SLURM_TASKS_PER_NODE")
    if not tasks:
        return [make_host(name) for name in names]
    counts: list[str] = []
    for item in tasks.split(","):  # 2(x3),1 means 2,2,2,1
        count, _, repeats = item.removesuffix(")").partition("(x")
        _check_count(len(counts) + int(repeats or 1))
        counts += [count] * int(repeats or 1)
    if len(counts) != len(names):
        raise ValueError(f"SLURM_TASKS_PER_NODE={tasks} does not fit {len(names)} nodes")
    return list(map(make_host, names, counts))


def _pbs(environ: Mapping[str, str]) -> list[Host]:
    return [Host(host.name, host.slots or 1) for host in read_hostfile(environ["PBS_NODEFILE"])]


def _lsf(environ: Mapping[str, str]) -> list[Host]:
    words = environ.get("LSB_MCPU_HOSTS", "").split()
    if len(words) % 2:
        raise ValueError("LSB_MCPU_HOSTS does not hold pairs of a host and a count")
    if words:
        return list(map(make_host, words[::2], words[1::2]))
    return [make_host(name, "1") for name in environ.get("LSB_HOSTS", "localhost").split()]


def _sge(environ: Mapping[str, str]) -> list[Host]:
    path, hosts = environ["PE_HOSTFILE"], []
    for number, line in read_lines(path):
        try:
            hosts.append(make_host(*line.split()[:2]))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return hosts


_READERS = {
    "Slurm": ("SLURM_JOB_NODELIST", _slurm),
    "PBS": ("PBS_NODEFILE", _pbs),
    "LSF": ("LSB_JOBID", _lsf),
    "SGE": ("PE_HOSTFILE", _sge),
}
