"""Defines what the dpl-runs of one job say to each other, where each host has its own.

Node 0 leads: it watches all ranks, gives the verdict and decides on restarts. The others follow.

    follower -> leader    hello (its host, its number of ranks and its terms), report (of a rank),
                          signal (one that it got), ended (its ranks are gone), alive
    leader -> follower    attempt (each node's host and ranks), start, order (for a rank), end,
                          say, probe (is it alive?), finish (with the job's status)

No program, argument, variable, path to write or pickle crosses in either direction. Each dpl-run
makes those from its own command line, and passes on only the reports and orders listed here.
"""

import os
import re

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.settings import Settings
from dpl_launcher.plan.job import MAX_RANKS_PER_HOST
from dpl_launcher.plan.node import Node
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.hosts import LOOPBACK

# Not "commit": rank 0 would unpickle it.
REPORTS = frozenset(
    {"ready", "joining", "joined", "finalising", "finalised", "raised", "exited", "lost"}
    | {"stopped", "stack", "status", "stalled", "debugger", "profile", "can_save", "saved"}
)
ORDERS = frozenset({"signal", "terminate", "stack", "status", "pause", "save"})
# What reading a message raises if it is not of this protocol.
MALFORMED = (ValueError, LookupError, TypeError, RecursionError)


def take_secret(settings: Settings, node: Node) -> bytes:
    """Returns the user's secret, and keeps it from the ranks. Some jobs need none."""
    secret = os.fsencode(os.environ.pop(env_vars.JOB_SECRET, "").strip())
    if not (secret or settings.trusted_network or node.master_addr in LOOPBACK):
        raise LaunchError(
            f"without a secret, whoever reaches {node.master} could join the job. Set "
            f"{env_vars.JOB_SECRET} to the same value on all hosts, as by `export "
            f"{env_vars.JOB_SECRET}=$(openssl rand -hex 32)` before srun; or add --trusted-network"
        )
    return secret


def read_node(host: str, count: int) -> tuple[str, int]:
    """Checks a node's host name and number of ranks, as another node gives them."""
    if not 0 < int(count) <= MAX_RANKS_PER_HOST:
        raise ValueError(f"no host has {count} ranks")
    return re.sub(r"[^\w.-]", "_", host[:253]), int(count)


def terms(settings: Settings) -> dict[str, str]:
    """Returns what all nodes must have alike, since it holds for the whole job."""
    from importlib.metadata import version  # slow to import, and other jobs do without

    timeline, summary = env_vars.profiling_switches(os.environ | settings.environment)
    values = {
        "dpl": version("dpl"),
        "--rdzv-id": settings.run_id,
        "--nnodes": settings.host_count,
        "--max-restarts": settings.max_restarts,
        "--timeout": settings.timeout,
        "--stall-timeout": settings.stall_timeout,
        "--grace-period": settings.grace_period,
        "--save-timeout": settings.save_timeout,
        "--share-gpus": settings.share_gpus,
        "--timeline": bool(timeline),
        "--summary": summary,
    }
    return {name: _spell(name, value) for name, value in values.items()}


def _spell(name: str, value: object) -> str:
    if value is None or value is False or value == "":
        return f"no {name}"
    return name if value is True else f"{name} {str(value).removesuffix('.0')}"
