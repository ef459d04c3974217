"""Checks that this host can run a rank, and reports its hardware."""

import os
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from dpl_launcher.agent.program import resolve_program
from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import loopback
from dpl_launcher.ipc.wire import Message
from dpl_launcher.runtime import env_vars, hardware, limits

# On another host than dpl-run's, these are dropped if they name a file that is not there.
_LOCAL_PATHS = ("TMPDIR", "XDG_RUNTIME_DIR", "SSH_AUTH_SOCK", "KRB5CCNAME")
_RANKS_OWN_DESCRIPTORS = 40  # while MPICH starts, with one network card


class Prepared(NamedTuple):
    environ: dict[str, str]
    program: tuple[str, list[str]]
    survey: dict[str, Any]  # for the supervisor, from the first rank of each host


def prepare(spec: Message, own_environ: dict[str, str], launched_size: int) -> Prepared:
    """Enters the rank's folder. Raises LaunchError with what stands in the rank's way."""
    is_home = spec["home"] == socket.gethostname()
    inherited = spec["defaults"] | (spec["at_home"] if is_home else {}) | own_environ
    for name in () if is_home else _LOCAL_PATHS:
        path = inherited.get(name, "").removeprefix("FILE:")
        if path.startswith("/") and not os.path.exists(path):
            del inherited[name]
    environ = inherited | spec["environment"]
    address = environ.pop(env_vars.SUPERVISOR)
    if launched_size != spec["size"]:
        raise LaunchError(f"mpiexec started {launched_size} of {spec['size']} ranks")
    try:
        os.chdir(spec["folder"])
    except OSError as error:
        raise LaunchError(f"cannot enter the folder {spec['folder']}: {error.strerror}") from None
    program = resolve_program(spec["argv"], environ)
    if spec["mpi"] == "MPICH" and spec["size"] > 1:
        _check_for_mpich(spec["size"] - spec["local_size"])
    if not spec["survey"]:
        return Prepared(environ, program, {})
    survey = _survey(environ)
    if spec["local_size"] < spec["size"]:
        from dpl_launcher.agent import network_survey  # only one rank of each host needs it

        survey |= network_survey.survey(spec, environ, address)
    elif is_home:
        loopback.confine_inherited()
    return Prepared(environ, program, survey)


def _check_for_mpich(remote_ranks: int) -> None:
    """Refuses a host on which MPI_Init would abort. Open MPI gets by with less."""
    if not os.access("/dev/shm", os.W_OK | os.X_OK):
        state = "is not writable" if os.path.isdir("/dev/shm") else "is missing"
        raise LaunchError(f"/dev/shm {state}, and MPI needs it. Mount a tmpfs there")
    if remote_ranks and not hardware.rdma_ports():  # UCX opens a socket to each of them
        limits.require_descriptors(_RANKS_OWN_DESCRIPTORS + remote_ranks)


def _survey(environ: Mapping[str, str]) -> dict[str, Any]:
    with socket.socket() as probe:
        probe.bind(("", 0))
        free_port = probe.getsockname()[1]
    return {
        "cores": hardware.usable_cores(),
        "quota": hardware.cpu_quota(),
        "gpus": [gpu.near_cpus for gpu in hardware.visible_gpus(environ)],
        "rdma_ports": hardware.rdma_ports(),
        "free_port": free_port,
    }
