"""Checks that this host can run a rank, and reports its hardware."""

import os
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from dpl_launcher.agent.program import resolve_program
from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc.wire import Message
from dpl_launcher.runtime import hardware


class Prepared(NamedTuple):
    environ: dict[str, str]
    program: tuple[str, list[str]]
    survey: dict[str, Any]  # for the supervisor, from the first rank of each host


def prepare(spec: Message, own_environ: dict[str, str], launched_size: int) -> Prepared:
    """Enters the rank's folder. Raises LaunchError with what stands in the rank's way."""
    environ = spec["defaults"] | own_environ | spec["environment"]
    if launched_size != spec["size"]:
        raise LaunchError(f"mpiexec started {launched_size} of {spec['size']} ranks")
    try:
        os.chdir(spec["folder"])
    except OSError as error:
        raise LaunchError(f"cannot enter the folder {spec['folder']}: {error.strerror}") from None
    program = resolve_program(spec["argv"], environ)
    return Prepared(environ, program, _survey(environ) if spec["survey"] else {})


def _survey(environ: Mapping[str, str]) -> dict[str, Any]:
    with socket.socket() as probe:
        probe.bind(("", 0))
        free_port = probe.getsockname()[1]
    return {
        "cores": hardware.usable_cores(),
        "quota": hardware.cpu_quota(),
        "gpus": [gpu.near_cpus for gpu in hardware.visible_gpus(environ)],
        "free_port": free_port,
    }
