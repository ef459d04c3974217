"""Implements dpl.clip_grad_norm_, and keeps a pipeline's stages from clipping each by itself."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import Tensor

from dpl import _torch, comparing
from dpl.comm.no_compile import no_compile
from dpl.comm.warn import refuse
from dpl.comm.world import Group, rank, scheduler_of
from dpl.train import clipping, dtensors, layout_cache
from dpl.train.gradients import reducer
from dpl.train.group import all_steppers
from dpl.train.seams import SplitModel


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
            need no group. For a `dpl.Pipeline`, give its `stage_group`.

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
    if group is None:
        _refuse_whole_stage(listed, max_norm)
    else:
        here = reducer.counted_here(used, scheduler_of(group).ranks)
        spanned = [each for each in _pipelines() if set(each.stage_group.ranks) <= set(group.ranks)]
        ties = {id(p) for each in spanned for p in each._counted_elsewhere()}
        counted = layout_cache.gradients_of(p for p in here if id(p) not in ties)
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


@cache
def watch_torchs_clipping() -> None:
    _torch.before_clipping(lambda given, max_norm, _: _refuse_whole_stage(given, max_norm))


def _refuse_whole_stage(parameters: Iterable[Tensor], max_norm: float) -> None:
    """A part of a stage may have a limit of its own, as in one process."""
    for pipeline in _pipelines() if max_norm != math.inf else ():
        trained = {id(p) for p in pipeline.parameters() if p.requires_grad}
        if trained and trained.issubset(map(id, parameters)):
            refuse(
                "this clips one stage of a pipeline to a norm of its own, where one process takes "
                "the norm of all stages. Give DistributedOptimizer max_grad_norm=, or call "
                "dpl.clip_grad_norm_ with group=pipe.stage_group. If each stage is meant to have "
                "its own norm, give that call group=pipe.data_group."
            )


def _pipelines() -> list[SplitModel]:
    models = (each.replica.model for each in all_steppers())
    return [m for m in models if isinstance(m, SplitModel) and len(m.stage_group.ranks) > 1]
