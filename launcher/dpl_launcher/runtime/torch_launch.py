"""Reads the variables in which torchrun, Kubernetes and their like tell a process its rank."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from dpl_launcher.errors import LaunchError
from dpl_launcher.runtime.hosts import LOOPBACK
from dpl_launcher.runtime.mpi.rank_variables import is_taken, read_launch

_DEFAULT_PORT = "29500"  # torchrun's
_ALONE = "To run alone, remove WORLD_SIZE from the environment"
_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


class TorchLaunch(NamedTuple):
    rank: int
    size: int
    address: str
    port: int
    agent_serves: bool  # torchrun serves the store, rather than rank 0
    is_on_loopback: bool = False  # all ranks look for the store there


def by_torchrun(environ: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_USE_AGENT_STORE" in environ


def read_torch_launch(environ: Mapping[str, str], fresh: bool = False) -> TorchLaunch | None:
    """Returns this process's place among several, or None if it is alone or a rank's child.

    `fresh` says that a launcher is known to have set the variables for this very process.
    """
    size, rank_text = _number(environ, "WORLD_SIZE", "1"), environ.get("RANK", "").strip()
    if size <= 1:
        if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in environ and _number(environ, "HOROVOD_SIZE", "1") > 1:
            raise LaunchError(
                "horovodrun started this job with its Gloo controller, which dpl cannot join. "
                "Use dpl-run, which takes the same options"
            )
        return None
    if not fresh and rank_text.isdecimal() and is_taken(environ, int(rank_text), size):
        return None
    if missing := [name for name in ("RANK", "MASTER_ADDR") if not environ.get(name, "").strip()]:
        raise LaunchError(
            f"WORLD_SIZE says that there are {size} processes, but without {' and '.join(missing)} "
            "this one cannot join them. Set that, start them with dpl-run or torchrun, or call "
            f"torch.distributed.init_process_group('dpl', ...) first. {_ALONE}"
        )
    rank, port = _number(environ, "RANK", ""), _number(environ, "MASTER_PORT", _DEFAULT_PORT)
    if rank >= size:
        raise LaunchError(f"RANK is {rank}, but with WORLD_SIZE={size} it must be below {size}")
    if not 0 < port < 1 << 16:
        raise LaunchError(f"MASTER_PORT must be from 1 to 65535, not {port}")
    agent_serves = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    address = environ["MASTER_ADDR"].strip()
    # Some operators for Kubernetes give rank 0 "localhost", and the others its real address.
    here = _number(environ, "LOCAL_WORLD_SIZE", str(size if address == "127.0.0.1" else 1))
    is_on_loopback = address in LOOPBACK and here >= size
    return TorchLaunch(rank, size, address, port, agent_serves, is_on_loopback)


def variables_for_srun(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns torchrun's variables for a task of an srun that may serve no MPI, else nothing."""
    launch = read_launch(environ)
    if launch is None or launch.family is not None or launch.size == 1:
        return {}
    # In a list such as "gpu[03-08,11],cpu1", the first number of each range is the first host's.
    hosts = re.sub(r"\[(\d+)[^]]*\]", r"\1", environ.get("SLURM_STEP_NODELIST", ""))
    job, step = _number(environ, "SLURM_JOB_ID", "0"), _number(environ, "SLURM_STEP_ID", "0")
    port = 15000 + (job * 97 + step) % 10000  # steps that share a host need different ones
    return {
        "RANK": str(launch.rank),
        "WORLD_SIZE": str(launch.size),
        "MASTER_ADDR": environ.get("MASTER_ADDR") or hosts.split(",")[0],
        "MASTER_PORT": environ.get("MASTER_PORT") or str(port),
    }


def _number(environ: Mapping[str, str], name: str, default: str) -> int:
    text = environ.get(name, "").strip() or default
    if not text.isdecimal():
        raise LaunchError(f"{name} must be a whole number, not {text!r}")
    return int(text)


def refuse_inherited(launch: TorchLaunch) -> None:
    """Raises if this process has merely inherited its rank from one that has not joined by dpl.

    No other rank would come to meet it. A parent that has not loaded torch is taken for a wrapper.
    """
    for parent in psutil.Process().parents():
        try:
            theirs = parent.environ()
            if any(theirs.get(name) != os.environ.get(name) for name in _PLACE):
                return
            has_torch = any("libtorch" in each.path for each in parent.memory_maps())
        except psutil.Error:
            return
        if has_torch:
            raise LaunchError(
                f"this process has inherited RANK={launch.rank} and WORLD_SIZE={launch.size} from "
                f"process {parent.pid}, which seems to be that rank. Call dpl.init() there before "
                "starting this one. If this one is the rank, call "
                f"torch.distributed.init_process_group('dpl') first. {_ALONE}"
            )
