"""Runs a job to its end: again after a failure, and without the hosts that are lost."""

import contextlib
import os
import shlex
import signal
from functools import partial

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import process_tree
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.options.settings import Settings
from dpl_launcher.plan import discovery
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import limits
from dpl_launcher.runtime.mpi.library import Mpi
from dpl_launcher.runtime.wording import name_hosts
from dpl_launcher.supervisor.attempt import Attempt
from dpl_launcher.supervisor.commit_store import CommitStore
from dpl_launcher.supervisor.diagnosis import START_FAILURE_STATUS, Verdict
from dpl_launcher.supervisor.nodes.follower import Follower
from dpl_launcher.supervisor.nodes.leader import Leader
from dpl_launcher.supervisor.profiles import ProfileCollector
from dpl_launcher.supervisor.signals import Interrupts
from dpl_launcher.supervisor.status_server import StatusServer
from dpl_launcher.supervisor.streams.output import Output


def run_job(job: Job, mpi: Mpi | None) -> int:
    """Returns the job's status. There is no `mpi` where each host has its own dpl-run."""
    settings, node = job.settings, job.node
    _fill_closed_streams()
    limits.raise_descriptor_limit(job.size + (node.total if node else 0))
    process_tree.adopt_orphans()
    output = Output(_line_tag(settings), settings.shown_ranks)
    loop = EventLoop()
    loop.on_signal(signal.SIGCHLD, lambda _: None)  # wakes the loop when mpiexec ends
    status = START_FAILURE_STATUS
    role: Follower | Interrupts
    if node and node.rank:
        role = Follower(job, node, loop, output)
    else:
        role = Interrupts(loop, settings, output)
    command = " : ".join(shlex.join(program.argv) for program in settings.programs)
    status_server = StatusServer(loop, command, lambda: role.ranks, node.rank if node else 0)
    try:
        status = role.run() if isinstance(role, Follower) else _lead(job, mpi, loop, output, role)
    except LaunchError as error:
        output.say(str(error))
    finally:
        status_server.close()
    is_told = output.close(loop, status != 0, role.in_a_hurry)
    return status or (128 + signal.SIGPIPE if output.broken else int(not is_told))


def _lead(
    job: Job, mpi: Mpi | None, loop: EventLoop, output: Output, interrupts: Interrupts
) -> int:
    leader = Leader(job, job.node, loop, interrupts, output.say) if job.node else None
    status = START_FAILURE_STATUS
    try:
        with contextlib.closing(ProfileCollector(job.settings, output)) as profiles:
            status = _run_attempts(job, mpi, loop, output, interrupts, profiles, leader)
    except LaunchError as error:
        if leader:
            leader.announce(str(error))
        raise
    finally:
        if leader:
            leader.finish(status)
    return status


def check_working_folder() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        name = f" {os.environ['PWD']}" if os.environ.get("PWD") else ""
        raise LaunchError(f"the working folder{name} has been deleted") from None


def _line_tag(settings: Settings) -> str:
    if settings.horovod or settings.timestamp_output:
        return "{time}" * settings.timestamp_output + "[{rank}]<{stream}>:"
    return "[{rank}] " * settings.tag_output


def _run_attempts(
    job: Job,
    mpi: Mpi | None,
    loop: EventLoop,
    output: Output,
    interrupts: Interrupts,
    profiles: ProfileCollector,
    leader: Leader | None,
) -> int:
    def report(verdict: Verdict) -> None:
        if verdict.report:
            output.say(verdict.report)
            if leader:
                leader.announce(verdict.report)

    settings = job.settings
    commits, restarts = CommitStore(), 0
    excluded: set[str] = set()
    while True:
        if leader:
            gathered = leader.gather()
            if isinstance(gathered, Verdict):
                report(gathered)
                return gathered.status
            job = gathered
        check_working_folder()
        attempt = Attempt(job, mpi, restarts, loop, output, interrupts, profiles, commits, leader)
        verdict = attempt.run()
        report(verdict)
        if verdict.status == 0 or not verdict.may_restart or interrupts.received:
            return verdict.status

        lost = verdict.lost_hosts & {block.host for block in job.blocks}
        shrinks = bool(lost and settings.min_ranks)
        # Leaving out a host that was gone from the start costs no restart.
        is_restart = attempt.started or not shrinks
        if is_restart and restarts == settings.max_restarts:
            if restarts:
                output.say(f"giving up after {restarts} restart{'s' * (restarts > 1)}")
            return verdict.status
        if settings.discovery:
            excluded |= lost
            try:
                job = discovery.plan_next_job(
                    settings, excluded, output.say, partial(_pause, loop, interrupts)
                )
            except LaunchError as error:
                output.say(str(error))
                return verdict.status
            output.say(f"going on with -np {job.size} on {name_hosts(b.host for b in job.blocks)}")
        elif shrinks:
            smaller, names = job.without(lost), name_hosts(sorted(lost))
            if smaller is None:
                output.say(
                    f"without {names}, fewer than --min-np {settings.min_ranks} ranks remain"
                )
                return verdict.status
            job = smaller
            output.say(f"going on without {names}, with -np {job.size}")
        if is_restart:
            restarts += 1
            output.say(f"restart {restarts} of {settings.max_restarts}")


def _pause(loop: EventLoop, interrupts: Interrupts, seconds: float) -> None:
    loop.run_until(lambda: bool(interrupts.received or interrupts.verdict()), seconds)
    if interrupts.received or interrupts.verdict():
        raise LaunchError("stopped while waiting for hosts")


def _fill_closed_streams() -> None:
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
