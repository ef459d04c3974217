"""Checks that a model of which only rank 0's copy is saved is the same on its other ranks."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from dpl.comm import world
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.warn import warn
from dpl.train.gradients import reducer
from dpl.train.replicas.comparison import compare_replicas, over
from dpl.train.replicas.inventory import Inventory, Named, is_plain
from dpl.train.seams import SplitModel

_warned: set[tuple[str, str]] = set()


def compare_models(header: Header, objects: Mapping[str, Any]) -> None:
    """Collective over the whole job."""
    scheduler, site = world.scheduler_of(None), call_site()
    if scheduler.size == 1:
        return
    own: Named = []
    verdicts: dict[str, str] = {}
    for label, model in objects.items():
        if not isinstance(model, nn.Module):
            continue
        named = [each for each in Inventory(model).parameters if is_plain(each[1])]
        wrapped = reducer.latest_wrapped_with({id(parameter) for _, parameter in named})
        ranks = wrapped.scheduler.ranks if wrapped else scheduler.ranks
        if 0 not in (model.data_group.ranks if isinstance(model, SplitModel) else ranks):
            continue
        named = [(f"{name} of {label!r}", parameter) for name, parameter in named]
        own += named
        # It is usual for rank 0 alone to load the best or the averaged weights before saving.
        trained = wrapped is not None and wrapped.drift.last_update.holds()
        verdict = _DRIFTED if trained else _CHANGED if wrapped else _UNWRAPPED
        verdicts |= {name: verdict if p.requires_grad else _CHANGED for name, p in named}

    def run(comm: Communicator, _: object) -> tuple[str, str] | None:
        gather = over(comm, scheduler.ranks)
        drift = compare_replicas(gather, own, f"at {site}", verdicts.__getitem__)
        if drift and drift.advice == _DRIFTED:
            raise drift.error("the replicas have drifted apart: parameter")
        return drift and (drift.name, drift.advice)

    if (result := scheduler.run(Operation(header, run))) and (site, result[0]) not in _warned:
        _warned.add((site, result[0]))
        message = f"parameter {result[0]} differs between the ranks, and only rank 0's is saved."
        warn(f"{message} {result[1]}", speaks=scheduler.rank == 0)


_OWN = "If it is each rank's own, declare that with dpl.local(model), and all are saved."
_DRIFTED = f"Change weights on all ranks alike. {_OWN}"
_CHANGED = f"The replicas have drifted apart, or the script has changed rank 0's alone. {_OWN}"
_UNWRAPPED = f"To train it as one, wrap its optimizer with dpl.DistributedOptimizer. {_OWN}"
