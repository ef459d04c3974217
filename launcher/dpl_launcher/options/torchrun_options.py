"""Defines torchrun's options for its nodes, and accepts those that dpl-run does without."""

from dpl_launcher.options.parser import Option, no_effect, refuse, store, whole_number
from dpl_launcher.options.settings import Settings


def _nodes(settings: Settings, _: str, text: str) -> None:
    least, colon, most = text.partition(":")
    settings.host_count = whole_number(least)
    if colon and whole_number(most) != settings.host_count:
        raise ValueError("a range is not supported; give the most hosts, and --min-np")


OPTIONS = [
    Option("--nnodes", "N", _nodes, "hosts in the job; of a list, the first N"),
    Option(
        "--node-rank",
        "K",
        store("node_rank", lambda text: whole_number(text, least=0)),
        "this host's number, with one dpl-run on each",
    ),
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
