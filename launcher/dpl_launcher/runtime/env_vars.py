"""Names every DPL_* environment variable, and reads the values that several processes need."""

import math
import os
from collections.abc import Mapping

# Set by users, or by dpl-run from its options.
BACKEND = "DPL_BACKEND"
JOB_SECRET = "DPL_JOB_SECRET"
MPI = "DPL_MPI"
SAVE_TIMEOUT = "DPL_SAVE_TIMEOUT"
STALL_TIMEOUT = "DPL_STALL_TIMEOUT"
STALL_WARNING = "DPL_STALL_WARNING"
STRICT = "DPL_STRICT"
SUMMARY = "DPL_SUMMARY"
TIMELINE = "DPL_TIMELINE"
SHARE_GPUS = "DPL_SHARE_GPUS"
HOROVOD = "DPL_HOROVOD"  # spelt out again in horovod_path/horovod.py, which imports nothing of ours

# Open MPI's lists of network cards, which dpl-run applies to every library.
OPEN_MPI_INCLUDE = "OMPI_MCA_btl_tcp_if_include"
OPEN_MPI_EXCLUDE = "OMPI_MCA_btl_tcp_if_exclude"

# From the supervisor to each agent, through mpiexec.
SUPERVISOR = "DPL_SUPERVISOR"  # its address
SECRET = "DPL_SECRET"  # in a form of ipc/secret.py
CARRIED_SECRET = "DPL_CARRIED_SECRET"  # the same, but through the remote shell; it comes first
PLACE = "DPL_PLACE"  # RANK/SIZE, where no mpiexec tells them

# From the supervisor or the agent to a rank.
RESTART_COUNT = "DPL_RESTART_COUNT"
KEEPS_COMMITS = "DPL_KEEPS_COMMITS"  # set where the job may be restarted
LAST_COMMIT = "DPL_LAST_COMMIT"  # the file that holds it
REPORT = "DPL_REPORT"  # the descriptors of the report channel
NETWORK = "DPL_NETWORK"  # the variables that dpl-run chose for the cards; an inner job drops them
COMPARE = "DPL_COMPARE"  # the orders of a run of --compare
SCRATCH = "DPL_SCRATCH"  # a folder that the agent removes

# From a rank to its children: this step of Slurm's has its ranks already.
SLURM_STEP_TAKEN = "DPL_SLURM_STEP_TAKEN"
RANK_TAKEN = "DPL_RANK_TAKEN"  # likewise, for the rank that other variables describe

DEFAULT_SAVE_TIMEOUT = 120.0


def is_on(environ: Mapping[str, str], variable: str) -> bool:
    return environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def seconds(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < float("inf"):
            return value
    except ValueError:
        pass
    raise ValueError("must be a number of seconds, 0 or more")


def seconds_in(environ: Mapping[str, str], variable: str) -> float | None:
    try:
        return seconds(environ[variable]) if environ.get(variable) else None
    except ValueError as error:
        raise ValueError(f"{variable}={environ[variable]}: {error}") from None


def stall_limits() -> tuple[float, float]:
    """Returns the seconds that a rank waits before it warns, and before it gives up."""
    return _time_limit(STALL_WARNING, 60), _time_limit(STALL_TIMEOUT, 1800)


def save_timeout(environ: Mapping[str, str] = os.environ) -> float:
    """Returns the seconds that the survivors of a failure have to save. With 0 they do not."""
    given = seconds_in(environ, SAVE_TIMEOUT)
    return DEFAULT_SAVE_TIMEOUT if given is None else given


def _time_limit(name: str, default: float) -> float:
    """Reads a time limit from a variable, in which 0 means never."""
    text = os.environ.get(name, "").strip() or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{name} must be a number of seconds, or 0 for never, not {text!r}")
    return seconds or math.inf


def profiling_switches(environ: Mapping[str, str]) -> tuple[str, bool]:
    """Returns the timeline's path, if any, and whether a summary is wanted."""
    return environ.get(TIMELINE, ""), is_on(environ, SUMMARY)


def horovod_stall_limits(environ: Mapping[str, str]) -> tuple[float | None, float | None]:
    """Returns the seconds to the warning and to the job's end: 0 for never, None where unset."""
    if is_on(environ, "HOROVOD_STALL_CHECK_DISABLE"):
        return 0, 0
    warning = seconds_in(environ, "HOROVOD_STALL_CHECK_TIME_SECONDS")
    limit = seconds_in(environ, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS")
    if limit is not None and limit <= (60 if warning is None else warning):
        limit = 0
    return warning, limit
