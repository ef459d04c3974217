"""Plans a job from the settings: how many ranks run which program on which host."""

import itertools
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.settings import Program, Settings
from dpl_launcher.plan.allocation import Allocation, read_allocation
from dpl_launcher.plan.hostfile import read_hostfile
from dpl_launcher.plan.node import Node, find_node
from dpl_launcher.runtime import hardware
from dpl_launcher.runtime.hosts import Host, is_local, machine, merge

MAX_RANKS_PER_HOST = 256
_TOKEN = int.from_bytes(os.urandom(8))


class Block(NamedTuple):
    """The ranks of one host, which are always consecutive."""

    host: str
    ranks: range


@dataclass(frozen=True)
class Job:
    settings: Settings
    blocks: list[Block]
    program_sizes: list[int]
    spare_hosts: list[Host]  # listed, but not needed so far
    scheduler: str | None
    # Where each host has its own dpl-run. Until they have met, `blocks` has only this host.
    node: Node | None = None
    token: int = _TOKEN  # tells this job from others, and stays the same in all its attempts

    @property
    def size(self) -> int:
        return self.blocks[-1].ranks.stop

    @property
    def is_local(self) -> bool:
        return len(self.blocks) == 1 and is_local(self.blocks[0].host)

    @property
    def own_ranks(self) -> range:
        """Returns the ranks that this dpl-run starts."""
        return self.blocks[self.node.rank].ranks if self.node else range(self.size)

    def among(self, nodes: Sequence[tuple[str, int]], token: int = _TOKEN) -> "Job":
        """Returns the whole job, given the host and the number of ranks of each node."""
        assert self.node
        if len(nodes) != self.node.total or nodes[self.node.rank][1] != self.size:
            raise ValueError("this host is not among these nodes")
        ends = itertools.accumulate(count for _, count in nodes)
        blocks = [
            Block(host, range(end - n, end)) for (host, n), end in zip(nodes, ends, strict=True)
        ]
        job = replace(self, blocks=blocks, program_sizes=[blocks[-1].ranks.stop], token=token)
        job.check_named_ranks()
        return job

    def check_named_ranks(self) -> None:
        settings, last = self.settings, self.size - 1
        if (settings.stdin_rank or 0) > last:
            raise LaunchError(f"--stdin {settings.stdin_rank}: the last rank is {last}")
        highest = max((ranks[-1] for ranks in settings.shown_ranks or ()), default=0)
        if highest > last and not settings.discovery:  # which may find more hosts later
            raise LaunchError(f"--show-ranks names rank {highest}, but the last rank is {last}")

    def programs_by_rank(self) -> Iterator[Program]:
        for program, size in zip(self.settings.programs, self.program_sizes, strict=True):
            yield from itertools.repeat(program, size)

    def without(self, lost: Collection[str]) -> "Job | None":
        """Moves the job off the `lost` hosts, onto the others and the spare ones.

        Returns None if fewer than --min-np ranks would remain.
        """
        shares = [(block.host, len(block.ranks)) for block in self.blocks if block.host not in lost]
        missing = self.size - sum(count for _, count in shares)
        unused = iter(self.spare_hosts)
        while missing and (spare := next(unused, None)):
            shares.append((spare.name, min(missing, spare.slots or 1)))
            missing -= shares[-1][1]
        size = self.size - missing
        if size < (self.settings.min_ranks or self.size):
            return None
        return replace(self, blocks=_blocks(shares), program_sizes=[size], spare_hosts=[*unused])


def plan_job(settings: Settings, environ: Mapping[str, str] = os.environ) -> Job:
    programs = settings.programs
    if not all(program.argv and program.argv != ["-m"] for program in programs):
        raise LaunchError("no program to run. Try `dpl-run -np 2 train.py`, or `dpl-run --help`")
    if len(programs) > 1 and settings.min_ranks:
        raise LaunchError("--min-np cannot shrink a job of several programs")
    for program in programs:
        _refuse_hosts_as_program(program)
    allocation = read_allocation(environ)
    hostfile = settings.hostfile or environ.get("HYDRA_HOST_FILE")
    listed = merge(read_hostfile(hostfile)) if hostfile else None
    known = allocation.hosts if listed is None and allocation else listed
    slots_are_cores = bool(allocation and listed is None and not allocation.slots_are_ranks)
    scheduler = allocation.scheduler if allocation else None
    named = [host for program in programs for host in program.hosts]
    if node := find_node(settings, environ, named or listed or (), allocation):
        here = _choose_hosts(replace(settings, host_count=1), named, listed)
        ((host, count),) = _one_rank_per_gpu(here, settings, environ, slots_are_cores=False)
        if settings.mpi or settings.remote_shell or settings.ssh_arguments or settings.report_port:
            settings.notes.append("the options for MPI and ssh have no effect with --node-rank")
        return Job(settings, _blocks([(host, count or 1)]), [count or 1], [], scheduler, node)

    if allocation and allocation.components > 1 and not named and listed is None:
        raise LaunchError(
            f"this is a heterogeneous job of {allocation.components} components, and dpl-run would "
            "use only the first. Name the hosts with -H, and add --rsh ssh to reach those of other "
            "components; or start the script with srun"
        )

    def place(named: Sequence[Host], count: int | None) -> tuple[list[Host], list[int]]:
        hosts = _choose_hosts(settings, named, known)
        if count is None and settings.per_host is None:
            hosts = _one_rank_per_gpu(hosts, settings, environ, slots_are_cores and not named)
        return hosts, _distribute(count, hosts, settings)

    if any(program.hosts for program in programs[1:]):
        if not all(program.hosts for program in programs):
            raise LaunchError("give hosts to every program, or only before the first")
        placed = [place(program.hosts, program.count) for program in programs]
        sizes = [sum(counts) for _, counts in placed]
    elif len(programs) > 1:
        sizes = [program.count or 1 for program in programs]
        placed = [place(programs[0].hosts, sum(sizes))]
    else:
        placed = [place(programs[0].hosts, programs[0].count)]
        sizes = [sum(placed[0][1])]

    pairs = [pair for hosts, counts in placed for pair in zip(hosts, counts, strict=True)]
    blocks = _blocks([(host.name, count) for host, count in pairs if count])
    spares = [host for host, count in pairs if not count]
    job = Job(settings, blocks, sizes, spares, scheduler)
    if (settings.min_ranks or 0) > job.size:
        raise LaunchError(f"--min-np {settings.min_ranks} is more than the job's {job.size} ranks")
    job.check_named_ranks()
    is_counted = named or listed or settings.per_host or any(each.count for each in programs)
    if allocation and allocation.slots_are_ranks and not is_counted:
        settings.notes += _idle_gpus(job, allocation, environ)
    return job


def _refuse_hosts_as_program(program: Program) -> None:
    """After `-H a:2 b:2`, the second host is read as the program."""
    word = program.argv[0]
    is_list = re.fullmatch(r"[\w.-]+:\d+|[\w.:-]*,[\w.:,-]*", word)
    if program.hosts and is_list and not (os.path.exists(word) or shutil.which(word)):
        raise LaunchError(f"found no program {word}. Part the hosts after -H by commas, not spaces")


def _idle_gpus(job: Job, allocation: Allocation, environ: Mapping[str, str]) -> list[str]:
    """Returns a note if the tasks are fewer than the GPUs, as in a batch script for torchrun."""
    variables = {**environ, **job.settings.environment}
    if hardware.hides_all_gpus(variables):
        return []
    asked = environ.get("SLURM_GPUS_PER_NODE", "").rpartition(":")[2]  # this may be a login node
    gpus = int(asked) if asked.isdecimal() else len(hardware.visible_gpus(variables))
    tasks = max(len(block.ranks) for block in job.blocks)
    if tasks >= gpus:
        return []
    return [
        f"{allocation.scheduler} was asked for {tasks} task{'s' * (tasks > 1)} per node, so ranks "
        f"get only {tasks} of each node's {gpus} GPUs. Add -N {gpus} for one rank per GPU, or "
        f"-N {tasks} if this is meant"
    ]


def _choose_hosts(
    settings: Settings, named: Sequence[Host], known: list[Host] | None
) -> list[Host]:
    if named:
        slots = {machine(host.name): host.slots for host in known or ()}
        hosts = [Host(name, own or slots.get(machine(name))) for name, own in merge(named)]
    else:
        hosts = [Host("localhost")] if known is None else known
    if not hosts:
        raise LaunchError("none of the listed hosts has a slot")
    if (settings.host_count or 0) > len(hosts):
        raise LaunchError(f"--nnodes {settings.host_count}, but only {len(hosts)} listed in -H")
    if settings.per_host:
        hosts = [Host(host.name, settings.per_host) for host in hosts]
    return hosts[: settings.host_count]


def _one_rank_per_gpu(
    hosts: list[Host], settings: Settings, environ: Mapping[str, str], slots_are_cores: bool
) -> list[Host]:
    """Gives a slot per GPU to the hosts that have no number of ranks yet.

    Other hosts are taken to have as many GPUs as this one; the start checks that.
    """
    if not slots_are_cores and all(host.slots for host in hosts):
        return hosts
    gpus = len(hardware.visible_gpus({**environ, **settings.environment}))
    if not gpus:
        return hosts
    return [Host(name, gpus if slots_are_cores else slots or gpus) for name, slots in hosts]


def _distribute(count: int | None, hosts: Sequence[Host], settings: Settings) -> list[int]:
    slots = [host.slots or 1 for host in hosts]
    total = sum(slots)
    if count is None:
        return slots
    if count > total and any(host.slots for host in hosts):
        problem = f"{count} ranks are more than the {total} slots"
        if settings.oversubscribe is False:
            raise LaunchError(problem)
        if settings.oversubscribe is None:
            settings.notes.append(f"{problem}; the rest are spread over the hosts")
    if count >= total:
        each, rest = divmod(count - total, len(hosts))
        return [own + each + (index < rest) for index, own in enumerate(slots)]
    level = max(slots)
    if settings.spread:  # fill all hosts to the same level, as far as their slots go
        levels = range(1, MAX_RANKS_PER_HOST + 1)
        level = next((n for n in levels if sum(min(own, n) for own in slots) >= count), level)
    counts = [min(own, level - 1) if settings.spread else 0 for own in slots]
    left = count - sum(counts)
    for index, own in enumerate(slots):
        taken = min(left, min(own, level) - counts[index])
        counts[index] += taken
        left -= taken
    return counts


def _blocks(shares: Sequence[tuple[str, int]]) -> list[Block]:
    blocks: dict[str, Block] = {}
    first = 0
    for key, run in itertools.groupby(shares, key=lambda share: machine(share[0])):
        names, counts = zip(*run, strict=True)
        count = sum(counts)
        if key in blocks:
            raise LaunchError(f"the ranks of {names[0]} must be consecutive: reorder the programs")
        if count > MAX_RANKS_PER_HOST:
            raise LaunchError(
                f"{count} ranks on {names[0]} are past the limit of {MAX_RANKS_PER_HOST} per host"
            )
        blocks[key] = Block(names[0], range(first, first + count))
        first += count
    return list(blocks.values())
