"""Measures the norm of a step's gradients for `max_grad_norm`, from what is known already."""

import math
from itertools import filterfalse
from typing import Any, NamedTuple

from torch import Tensor

from dpl.train import clipping, dtensors
from dpl.train.gradients.norm_cache import NormCache
from dpl.train.gradients.registry import Ownership
from dpl.train.layout_cache import gradients_of
from dpl.train.replicas.replica import Replica
from dpl.train.seams import SplitModel


class KnownNorm(NamedTuple):
    """The parts of the gradients' norm that need not be measured again."""

    cache: NormCache | None = None  # from the reduction, if it still holds on all ranks
    local_squares: Tensor | None = None  # of the dpl.local parameters


def measure(
    replica: Replica, ownership: Ownership, known: KnownNorm, limit: float
) -> tuple[clipping.Gradients, Tensor | None]:
    """Sets `grad_norm`. Returns the gradients and the factor that clips them."""
    optimizer = replica.optimizer
    split = replica.model if isinstance(replica.model, SplitModel) else None
    elsewhere = set(map(id, split._counted_elsewhere())) if split is not None else set()
    gradients, rest, squares = _gradients_to_clip(replica, ownership, known.cache, elsewhere)
    if known.local_squares is not None:
        rest = [*rest, known.local_squares.sqrt()]
        gradients = gradients + gradients_of(replica.local)
    if sharded := [g for g in gradients_of(replica.shards) if g is not None]:
        rest = rest + clipping.norms_of_shards(sharded)
        gradients = gradients + list(map(dtensors.shard_of, sharded))
    group = split.stage_group if split is not None else None
    norm = clipping.total_norm(rest, group=group, known_squares=squares)
    # GradScaler leaves it to a fused optimizer to unscale the gradients.
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        norm = norm / scale.to(norm.device).reshape(())
    optimizer.grad_norm = clipping.reported(norm, gradients)  # type: ignore[attr-defined]
    return gradients, None if limit == math.inf else clipping.clip_factor(norm, limit)


def _gradients_to_clip(
    replica: Replica, ownership: Ownership, cache: NormCache | None, elsewhere: set[int]
) -> tuple[list[Any], list[Any], float]:
    """Returns the tensors to scale, those to measure, and the squared norm of all others.

    `elsewhere` has the ids of the parameters that another stage of a pipeline measures.
    """
    scaled: list[Any] = []
    measured, squares = [], 0.0
    counted = ownership.own.keys() - elsewhere if elsewhere else ownership.own.keys()
    parameters = replica.optimized
    # On a GPU each tensor costs the host time, so a bucket is measured as one. That is so even
    # where its gradients lie elsewhere, since all ranks must round alike.
    in_buckets: set[int] = set()
    for bucket in ownership.gradients.buckets.all:
        if bucket.on_gpu and counted >= bucket.ids and (found := bucket.gradients_as_one()):
            flat, stands_for_them = found
            measured.append(flat)
            scaled += [flat] if stands_for_them else gradients_of(bucket.parameters)
            in_buckets |= bucket.ids
    if in_buckets:
        parameters = [
            ownership.own[key] for key in filterfalse(in_buckets.__contains__, ownership.own)
        ]
    gradients = gradients_of(parameters)
    scaled += gradients
    cached = set() if cache is None else set(map(id, cache.parameters))
    if cache is not None and counted >= cached and in_buckets.isdisjoint(cached):
        elsewhere, squares = elsewhere | cached, cache.squares
    if elsewhere:
        gradients = gradients_of([p for p in parameters if id(p) not in elsewhere])
    return scaled, measured + gradients, squares
