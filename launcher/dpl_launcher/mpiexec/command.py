"""Builds the command line, variables and host file with which mpiexec starts a job.

mpiexec starts only the shim. Programs, arguments and variables follow over the report channel, so
no remote shell and no mpiexec ever parses them, and they cross the network encrypted.
"""

import os
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping
from typing import NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.mpiexec import control_network
from dpl_launcher.plan import environment
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.hosts import LOOPBACK
from dpl_launcher.runtime.mpi.library import Mpi

SHIM = [sys.executable, "-P", "-m", "dpl_launcher.agent.shim"]
_NEEDED_BY_SHIM = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_HYDRA_EXTRA = "HYDRA_LAUNCHER_EXTRA_ARGS"
_OPEN_MPI_EXTRA = ["OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"]


class Command(NamedTuple):
    argv: list[str]
    variables: dict[str, str]  # added to dpl-run's own
    hostfile: str  # the content of the file that argv names
    notes: list[str]


def build_command(job: Job, mpi: Mpi, hostfile_path: str, relay: str | None = None) -> Command:
    """`relay` is a program that stands in for the remote shell."""
    own = socket.gethostname()
    # Remote daemons call back to the local host's name, which "localhost" would not give them.
    shares = [(own if host.lower() in LOOPBACK else host, len(ranks)) for host, ranks in job.blocks]
    build = _hydra if mpi.family == "MPICH" else _open_mpi
    shell = [relay] if relay else whole_shell(job, mpi)
    arguments, variables, hostfile = build(job, shares, hostfile_path, shell)
    notes = environment.notes(job, os.environ)
    for family, spelling, extra in job.settings.mpiexec_arguments:
        if family not in (None, mpi.family):
            notes += [f"{spelling} has no effect on {mpi.family}"] if spelling else []
        elif extra[:1] == ["-launcher"] and "-launcher" in arguments:
            notes += [] if extra[1] in arguments else [f"{spelling} {extra[1]} has no effect here"]
        else:
            arguments += extra
    if not job.is_local:
        arguments += ["-wdir", "/"]  # the agent changes folder, and says so if it cannot
        if mpi.family == "Open MPI":
            variables |= control_network.open_mpi_variables(job, mpi)
        if job.scheduler == "Slurm":
            variables["SLURM_CPU_BIND"] = "none"  # the daemon's cores are divided among its ranks
    if shell is None and (job.settings.remote_shell or job.settings.ssh_arguments):
        notes.append("the options for ssh have no effect: no host is reached by a remote shell")
    if os.environ.get("MPI4PY_LIBMPI", mpi.library) != mpi.library:
        notes.append("MPI4PY_LIBMPI has no effect: the library follows mpiexec (see --mpi)")
    if "CRAY_MPICH_DIR" in os.environ and not job.is_local:
        notes.append(
            "Cray's MPICH is not used, since only srun and PALS can start it: "
            "see Cray systems in docs/reference/clusters.md"
        )
    argv = [mpi.mpiexec, *arguments, "-n", str(job.size), *SHIM]
    return Command(argv, variables, hostfile, notes)


def mpiexec_environment(job: Job, command: Command, environ: Mapping[str, str]) -> dict[str, str]:
    result = environment.for_daemons(job, environ)
    for name in ("MPIEXEC_TIMEOUT", "HYDRA_HOST_FILE"):  # dpl-run has read these itself
        result.pop(name, None)
    result.pop("LSB_AFFINITY_HOSTFILE", None)  # Open MPI would place the ranks by it
    return result | command.variables


def remote_shell(job: Job) -> list[str] | None:
    """Returns the command that reaches other hosts.

    It is None if the job has no other hosts, or the batch scheduler reaches them.
    """
    settings = job.settings
    # Under the other batch schedulers an MPI may use ssh, so a port or a key must not get lost.
    asked_for = settings.remote_shell or (settings.ssh_arguments and job.scheduler != "Slurm")
    if job.is_local or (job.scheduler and not asked_for):
        return None
    program, *arguments = settings.remote_shell or _site_remote_shell() or ["ssh"]
    path = shutil.which(program)
    if path is None:
        raise LaunchError(f"cannot find the remote shell {program!r}; name another with --rsh")
    if os.path.basename(program) == "ssh":
        arguments += ["-o", "BatchMode=yes"]  # nobody could answer a prompt
    command = [os.path.abspath(path), *arguments, *settings.ssh_arguments]
    for word in command:
        if any(map(str.isspace, word)):
            raise LaunchError(
                f"mpiexec would split {word!r} at the space; put that setting in ~/.ssh/config"
            )
    return command


def whole_shell(job: Job, mpi: Mpi) -> list[str] | None:
    """Returns the remote shell with the arguments that mpiexec's variables have for it."""
    shell = remote_shell(job)
    if shell is None:
        return None
    names = [_HYDRA_EXTRA] if mpi.family == "MPICH" else _OPEN_MPI_EXTRA
    extra = next(filter(None, map(os.environ.get, names)), "").split()
    if mpi.family == "MPICH" and os.environ.get("HYDRA_BOOTSTRAP") == "slurm":
        extra = []  # from version 23.11, Slurm sets both variables, and means srun's arguments
    no_x11 = ["-x"] if os.path.basename(shell[0]) == "ssh" and mpi.family != "MPICH" else []
    return [shell[0], *no_x11, *extra, *shell[1:]]


def _site_remote_shell() -> list[str]:
    names = ("HYDRA_LAUNCHER_EXEC", "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent")
    return next((shlex.split(os.environ[name]) for name in names if name in os.environ), [])


_Parts = tuple[list[str], dict[str, str], str]


def _hydra(
    job: Job, shares: list[tuple[str, int]], hostfile_path: str, shell: list[str] | None
) -> _Parts:
    if job.is_local:
        return ["-launcher", "fork", "-hosts", "localhost"], {}, ""
    arguments, variables = ["-f", hostfile_path], {}
    if cards := control_network.named_cards_here(job):
        arguments += ["-iface", cards[0]]
    if shell:
        arguments += ["-launcher", "ssh", "-launcher-exec", shell[0]]
        if shell[1:] or _HYDRA_EXTRA in os.environ:
            variables[_HYDRA_EXTRA] = " ".join(shell[1:])
    return arguments, variables, "".join(f"{name}:{count}\n" for name, count in shares)


def _open_mpi(
    job: Job, shares: list[tuple[str, int]], hostfile_path: str, shell: list[str] | None
) -> _Parts:
    arguments = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--map-by", "slot"]
    for name in (env_vars.SUPERVISOR, env_vars.SECRET, *filter(os.environ.get, _NEEDED_BY_SHIM)):
        arguments += ["-x", name]
    # Variables rather than flags, since versions 4 and 5 each ignore the other's names.
    variables = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
    if job.is_local:
        return [*arguments, "-H", f"localhost:{job.size}"], variables, ""
    if shell:
        variables |= {"OMPI_MCA_plm": "rsh", "PRTE_MCA_plm": "ssh"}
        for prefix in ("OMPI_MCA_plm_rsh", "PRTE_MCA_plm_ssh"):
            variables[f"{prefix}_agent"] = shell[0]
            variables[f"{prefix}_no_tree_spawn"] = "1"  # only this host may hold the key
            if shell[1:] or f"{prefix}_args" in os.environ:
                variables[f"{prefix}_args"] = " ".join(shell[1:])
    hostfile = "".join(f"{name} slots={count}\n" for name, count in shares)
    return [*arguments, "--hostfile", hostfile_path], variables, hostfile
