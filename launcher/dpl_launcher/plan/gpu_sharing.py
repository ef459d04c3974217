"""Gives the variables under which NCCL accepts several ranks on one GPU, for --share-gpus.

NCCL refuses two ranks only if both their host and their GPU are the same, and NCCL_HOSTID names
the host. So each rank poses as a host of its own, and reaches the others through sockets.
"""

from collections.abc import Mapping

from dpl_launcher.runtime import env_vars


def required(rank: int) -> dict[str, str]:
    """Returns the variables that replace the user's, with which NCCL would see the sharing."""
    return {env_vars.SHARE_GPUS: "1", "NCCL_HOSTID": f"dpl-rank-{rank}", "NCCL_MNNVL_ENABLE": "0"}


def defaults(own: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that give way to the user's `own` values."""
    variables = {"NCCL_NVLS_ENABLE": "0", "NCCL_RAS_ENABLE": "0"}
    if "NCCL_NET" not in own:
        variables |= {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    return variables
