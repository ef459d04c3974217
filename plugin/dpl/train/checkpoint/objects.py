"""What dpl.save and the Checkpointer both ask of the objects, and say of them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from dpl.comm import world
from dpl.comm.engine.operation import Header
from dpl.comm.warn import warn
from dpl.train.replicas.local import is_local
from dpl.train.seams import SplitModel, hooks_of


def header_of(kind: str, names: Iterable[str] = ()) -> Header:
    listed = tuple(sorted(names))
    return Header(world.USER, kind, (("names", listed),) if listed else ())


def check_optimizers(objects: Mapping[str, Any]) -> None:
    """Refuses a pipeline's unwrapped optimizer, of which only rank 0's stage would be saved."""
    models = [each for each in objects.values() if isinstance(each, SplitModel)]
    if any(len(model.stage_group.ranks) > 1 for model in models):
        for name, each in objects.items():
            is_plain = isinstance(each, Optimizer) and not hooks_of(each).is_optimizer
            if is_plain and not is_local(each):
                raise ValueError(
                    f"{name!r} holds the state of one stage only. For a pipeline's checkpoint, "
                    "wrap it first: dpl.DistributedOptimizer(optimizer, pipe)"
                )


def warn_of_other_ranks(source: Path, own_state: str, saved: int) -> None:
    now = world.size()
    fate = "The new ranks get rank 0's" if now > saved else "That of the other ranks is left out"
    warn(
        f"{source} keeps {own_state} for each of {saved} ranks, but this job has {now}. {fate}. "
        f"To resume exactly, start {saved} ranks.",
        speaks=world.rank() == 0,
    )
