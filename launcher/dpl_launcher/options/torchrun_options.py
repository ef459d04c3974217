"""Accepts torchrun's options for its rendezvous and its own agent, which dpl-run does without."""

from dpl_launcher.options.parser import Option, no_effect, refuse, store, whole_number
from dpl_launcher.options.settings import Settings

_ONE_COMMAND = "start dpl-run once, with all hosts in -H or in the allocation"


def _nodes(settings: Settings, _: str, text: str) -> None:
    least, colon, most = text.partition(":")
    settings.host_count = whole_number(least)
    if colon and whole_number(most) != settings.host_count:
        raise ValueError("a range is not supported; give the most hosts, and --min-np")


def _node_rank(settings: Settings, _: str, text: str) -> None:
    if whole_number(text, least=0):
        raise ValueError(_ONE_COMMAND)


OPTIONS = [
    Option("--nnodes", "N", _nodes),
    Option("--node-rank", "N", _node_rank),
    Option("--rdzv-id", "NAME", store("run_id")),
    Option(
        "--rdzv-endpoint --rdzv-backend --rdzv-conf --local-addr",
        "VALUE",
        no_effect("dpl-run brings the ranks together itself"),
    ),
    Option("--monitor-interval", "SECONDS", no_effect("dpl-run sees a failure at once")),
    Option(
        "--start-method --role",
        "NAME",
        no_effect("it is for torchrun's own agent"),
    ),
    Option("--no-python", "", no_effect("dpl-run starts any program")),
    Option("--log-dir --redirects --tee", "VALUE", refuse("use --output-filename or --tag-output")),
]
