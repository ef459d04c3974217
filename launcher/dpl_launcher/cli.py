"""Reads dpl-run's command line, and runs the job or prints what was asked for."""

import os
import shlex
import sys
from collections.abc import Sequence

from dpl_launcher.errors import LaunchError
from dpl_launcher.mpiexec.command import Command, build_command
from dpl_launcher.options import horovod_options
from dpl_launcher.options.table import help_text, parse_options
from dpl_launcher.plan import discovery
from dpl_launcher.plan.job import Job, plan_job
from dpl_launcher.runtime.mpi.library import Mpi, choose_mpi
from dpl_launcher.runtime.wording import format_ranges
from dpl_launcher.self_check import run_check
from dpl_launcher.supervisor.diagnosis import START_FAILURE_STATUS
from dpl_launcher.supervisor.restarts import check_working_folder, run_job


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except LaunchError as error:
        _say(str(error))
        return START_FAILURE_STATUS
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails once more
        return 141


def _say(text: str) -> None:
    print(f"dpl-run: {text}", file=sys.stderr)


def _run(arguments: Sequence[str]) -> int:
    check_working_folder()
    settings = parse_options(arguments)
    if settings.action == "help":
        print(help_text())
        return 0
    if settings.action == "check-build":
        print(horovod_options.build_checklist())
        return 0
    if settings.action == "version":
        from importlib.metadata import version

        print(f"dpl-run {version('dpl')}")
        return 0
    if settings.action == "status":
        from dpl_launcher.status.view import show_status

        return show_status(settings)
    if settings.action == "check":
        return run_check(settings)
    if settings.compare_steps and settings.action == "run":
        from dpl_launcher.compare.runs import run_comparison

        return run_comparison(settings, _say)

    job = discovery.plan_first_job(settings, _say) if settings.discovery else plan_job(settings)
    mpi = None if job.node else choose_mpi(os.environ, settings.mpi)
    command = build_command(job, mpi, "HOSTFILE") if mpi else None
    for note in dict.fromkeys(settings.notes + (command.notes if command else [])):
        _say(f"note: {note}")
    plan = describe_plan(job, mpi, command) if mpi and command else describe_node(job)
    if settings.action == "dry-run":
        print(plan)
        return 0
    if settings.verbose:
        print(plan, file=sys.stderr)
    return run_job(job, mpi)


def describe_plan(job: Job, mpi: Mpi, command: Command) -> str:
    lines = [f"MPI: {mpi.family}, {mpi.library} ({mpi.reason})"]
    lines += [f"Allocation: {job.scheduler}"] if job.scheduler else []
    lines.append(f"Ranks: {job.size}")
    lines += [f"  {format_ranges(ranks)} on {host}" for host, ranks in job.blocks]
    first = 0
    for program, size in zip(job.settings.programs, job.program_sizes, strict=True):
        words = _assignments(job.settings.environment | program.environment)
        words.append(shlex.join(program.argv))
        words += [f"(in {program.folder})"] if program.folder else []
        lines.append(f"Program of {format_ranges(range(first, first + size))}: {' '.join(words)}")
        first += size
    lines.append(
        f"Command: {' '.join([*_assignments(command.variables), shlex.join(command.argv)])}"
    )
    if command.hostfile:
        lines += ["HOSTFILE:", *(f"  {line}" for line in command.hostfile.splitlines())]
    return "\n".join(lines)


def describe_node(job: Job) -> str:
    assert job.node
    program = shlex.join(job.settings.program.argv)
    return f"{job.node.describe()}\nRanks on this host: {job.size}\nProgram: {program}"


def _assignments(variables: dict[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
