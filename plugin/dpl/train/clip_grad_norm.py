"""Implements dpl.clip_grad_norm_."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dpl import comparing
from dpl.comm.no_compile import no_compile
from dpl.comm.world import Group, rank, scheduler_of
from dpl.train import clipping, dtensors, layout_cache
from dpl.train.gradients import reducer


@no_compile
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    group: Group | None = None,
) -> Tensor:
    """Clips gradients in place to one norm, over any mix of devices, dtypes and ranks.

    Collective only with `group`, or for DTensors, as under `fully_shard`. Their norm is taken over
    all shards, and what several ranks hold counts once.

    Args:
        parameters: The parameters whose gradients to clip. A repeated one counts once.
        max_norm: The largest norm allowed: 0 or more. `math.inf` measures without clipping.
        norm_type: The p of the p-norm, or `math.inf`.
        group: Ranks that hold different parameters, whose gradients all count in the norm. One that
            `dpl.DistributedOptimizer` keeps equal on several of them counts once. Replicas alone
            need no group.

    Returns:
        The norm before clipping, as a float32 tensor; float64 if a gradient has double precision.

    Example:
        loss_fn(model(x), y).backward()
        norm = dpl.clip_grad_norm_(model.parameters(), max_norm=1.0)
        opt.step()
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    if math.isnan(norm_type := float(norm_type)):
        raise ValueError("norm_type must be a number or infinity, not nan")
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    used = [p for p in {id(p): p for p in listed}.values() if p.grad is not None]
    sharded = [p.grad for p in used if p.grad is not None and dtensors.is_dtensor(p.grad)]
    if sharded:
        used = [p for p in used if not dtensors.is_dtensor(p.grad)]
    gradients = counted = layout_cache.gradients_of(used)
    if group is not None:
        counted = layout_cache.gradients_of(reducer.counted_here(used, scheduler_of(group).ranks))
    if sharded:
        gradients = gradients + list(map(dtensors.shard_of, sharded))
        counted = counted + _norms_counted_here(sharded, norm_type, group)
    norm = clipping.total_norm(counted, norm_type, group=group)
    if comparing.recorder:
        comparing.recorder.clipped(norm)
    if max_norm != math.inf:
        clipping.scale_gradients(gradients, clipping.clip_factor(norm, float(max_norm)))
    return clipping.reported(norm, gradients)


def _norms_counted_here(sharded: list[Any], norm_type: float, group: Group | None) -> list[Tensor]:
    """Every rank of a mesh learns the whole norm, which `group` must add only once."""
    counted = []
    for (mesh, _), members in dtensors.by_layout(sharded).items():
        norms = clipping.norms_of_shards(layout_cache.pick(sharded, members), norm_type)
        if group is None or rank() == min(set(group.ranks) & set(mesh.mesh.flatten().tolist())):
            counted += norms
    return counted
