"""Keeps ranks that each read their own data in step, by one small sum for each batch."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dpl.comm import builders, world
from dpl.comm.engine.operation import Header
from dpl.train.group import Weight
from dpl.train.loader.fetch import Fetched
from dpl.train.loader.shares import Share
from dpl.train.sums import sum_over_ranks


def in_step(
    own: Iterator[Fetched], weigh: Callable[[Fetched], float], group: world.Group | None, draw: int
) -> Iterator[tuple[Fetched, Weight]]:
    """Collective: yields this rank's batches, then filler until all ranks have run out."""
    size = world.size(group)
    filler: list[Any] = []
    while True:
        item = next(own, None)
        if item is not None and not filler and size > 1:
            filler.append(copy.deepcopy(item.batch))  # the script may change its own
        samples, weight = (item.kept, weigh(item)) if item else (0, 0.0)
        terms = [item is not None, not filler, samples, weight, weight**2]
        summed = torch.tensor(terms, dtype=torch.float64, device="cpu")
        sum_over_ranks(summed, "loader", group)
        active, lacking, all_samples, total, squares = summed.tolist()
        if not active:
            return
        if lacking and size > 1:
            filler = _from_a_rank_with_data(item, filler, group)
        even = math.isclose(squares * size, total**2, rel_tol=1e-14)
        fetched = item or Fetched(Share(0, 0, 0, 0), copy.deepcopy(filler[0]), 0)
        share = fetched.share._replace(
            own=samples, total=int(all_samples), drawn=draw, proportions=0 if even else None
        )
        yield fetched._replace(share=share), Weight(weight, total, filler=item is None)


def _from_a_rank_with_data(item: Fetched | None, filler: Any, group: world.Group | None) -> Any:
    scheduler, header = world.scheduler_of(group), Header("loader", "filler")
    root = builders.gather_values(scheduler, header, item is not None).index(True)
    return builders.gather_objects(scheduler, header, filler, scheduler.rank == root)[root]
