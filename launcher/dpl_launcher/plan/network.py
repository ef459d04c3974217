"""Chooses the network cards of each host, and the variables that tell MPI, NCCL and Gloo of them.

Left alone, these libraries use any card that has an address, whether it leads anywhere or not.
Every variable here gives way to the user's. RDMA ports stay in use whatever cards are chosen.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from dpl_launcher.runtime import env_vars

Survey = Mapping[str, Any]  # of one host, from agent/network_survey.py
_BRIDGES = {"UCX_TCP_BRIDGE_ENABLE": "y"}  # by default, UCX passes over them


def on_one_host(rdma_ports: Sequence[str]) -> dict[str, str]:
    return {
        "UCX_NET_DEVICES": ",".join(["lo", *rdma_ports]),
        "FI_TCP_IFACE": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        # Its TCP transport listens on all addresses, whatever cards it is given.
        "OMPI_MCA_btl": "^tcp,ofi,openib,uct,usnic",
    }


def between_hosts(surveys: Sequence[Survey], master_addr: str) -> list[dict[str, str]]:
    """Returns each host's variables. There are none if the libraries can use every card."""
    shared = [far for far in surveys[0]["routes"] if all(far in s["routes"] for s in surveys)]
    # Gloo takes the first card, which must be on the same network on all hosts.
    shared.sort(key=lambda far: far != master_addr)
    if not shared:
        return [_without_routes(survey) for survey in surveys]
    pairs = [(list(dict.fromkeys(s["routes"][far] for far in shared)), s) for s in surveys]
    if not any(s["bridges"] or set(cards) != set(s["present"]) for cards, s in pairs):
        return [{} for _ in surveys]
    return [_variables(cards, survey) for cards, survey in pairs]


def _without_routes(survey: Survey) -> dict[str, str]:
    """Follows the user's lists, and guesses nothing."""
    cards = survey["allowed"]
    if survey["is_named"]:
        return _variables(cards, survey)
    if cards == survey["present"]:
        return _BRIDGES if cards and cards == survey["bridges"] else {}
    variables = _variables(cards, survey)
    if len(cards) > 1:
        del variables["GLOO_SOCKET_IFNAME"]
    return variables


def _variables(cards: Sequence[str], survey: Survey) -> dict[str, str]:
    favoured = [] if survey["is_named"] else [name for name in cards if name.startswith("ib")]
    variables = {
        "UCX_NET_DEVICES": ",".join([*cards, *survey["rdma_ports"]]),
        "FI_TCP_IFACE": cards[0],
        env_vars.OPEN_MPI_INCLUDE: ",".join(cards),
        "NCCL_SOCKET_IFNAME": "=" + ",".join(favoured or cards),  # as NCCL itself favours them
        "GLOO_SOCKET_IFNAME": cards[0],  # a list would have to be as long on every host
    }
    if set(cards) & set(survey["bridges"]):
        variables |= _BRIDGES
    return {name: value for name, value in variables.items() if name not in survey["settled"]}
