"""Computes one gradient norm over any mix of devices, dtypes and ranks, and scales gradients."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from dpl import _torch, tracing
from dpl.comm import kernels, tensors, world
from dpl.comm.builders import Allreduce
from dpl.comm.world import Group, scheduler_of
from dpl.train import dtensors, layout_cache

_EPSILON = 1e-6  # torch's, so that both clip alike
# Below this size a tensor costs torch more in dispatch than in arithmetic.
_SMALL_BYTES = 128 << 10
Gradients = Sequence[Tensor | None]  # None stands for a parameter that has no gradient


def _on_cpu(number: float) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _norm_of_alike(gradients: list[Tensor], norm_type: float) -> Tensor:
    wide = torch.promote_types(gradients[0].dtype, torch.float32)
    return _combine(torch.stack(_torch.foreach_norm(gradients, norm_type, dtype=wide)), norm_type)


def _combine(norms: Tensor, norm_type: float) -> Tensor:
    """Returns the norm of a whole, in float64, from those of its parts."""
    if norm_type == 0:  # each is a count
        return norms.sum(dtype=torch.float64)
    return cast(Tensor, torch.linalg.vector_norm(norms, norm_type, dtype=torch.float64))


def _combine_all(norms: list[Tensor], norm_type: float) -> Tensor:
    return norms[0] if len(norms) == 1 else _combine(torch.stack(norms), norm_type)


def _combine_over_ranks(part: Tensor, norm_type: float, group: Group) -> Tensor:
    """Gathers the parts by a sum, one slot per rank: NCCL's min and max need not keep a NaN."""
    scheduler = scheduler_of(group)
    parts = part.new_zeros(scheduler.size)
    parts[scheduler.rank] = part
    scheduler.run(Allreduce(scheduler, "norm", parts, "sum", "clip_grad_norm_"))
    return _combine(parts, norm_type)


class _Kind(NamedTuple):
    """What gradients must have in common for one call to take them all."""

    device: torch.device
    dtype: torch.dtype
    is_sparse: bool
    is_small: bool  # and contiguous on the CPU, so that csrc takes it


@layout_cache.by_layout
def _slots_by_kind(gradients: list[Tensor | None]) -> dict[_Kind, list[int]]:
    slots = defaultdict(list)
    for slot, g in enumerate(gradients):
        if g is not None and g.numel():
            plain = g.is_cpu and not g.is_sparse and g.is_contiguous()
            is_small = plain and g.dtype in kernels.TYPE_CODES and g.nbytes < _SMALL_BYTES
            slots[_Kind(g.device, g.dtype, g.is_sparse, is_small)].append(slot)
    return slots


def _by_kind(gradients: Gradients) -> list[tuple[_Kind, list[Tensor]]]:
    listed: list[Any] = list(gradients)
    return [(kind, layout_cache.pick(listed, at)) for kind, at in _slots_by_kind(listed).items()]


@tracing.traced(tracing.Kind.CLIPPING)
@torch.no_grad()
def total_norm(
    gradients: Gradients,
    norm_type: float = 2.0,
    *,
    group: Group | None = None,
    known_squares: float = 0.0,
) -> Tensor:
    """Returns the norm in float64, on a GPU if any gradient is.

    `known_squares` is the squared norm of further gradients, which are not listed.
    """
    norms: dict[torch.device, list[Tensor]] = {}
    for kind, alike in _by_kind(gradients):
        if kind.is_sparse:
            alike = [values for g in alike if (values := g.coalesce().values()).numel()]
        if alike and norm_type == 2 and kind.device.type == "cpu":
            dense = alike if kind.is_small else list(map(tensors.dense, alike))
            known_squares += sum(kernels.squared_norms(dense))
        elif alike:
            norms.setdefault(kind.device, []).append(_norm_of_alike(alike, norm_type))
    if norm_type == 2 and not norms and group is None:
        return _on_cpu(math.sqrt(known_squares))
    home = next((device for device in norms if device.type != "cpu"), torch.device("cpu"))
    if group is not None:
        home = world.device()  # of one type on all ranks, even on one that has no gradient
    parts = [
        _combine_all(on_device, norm_type).to(home, non_blocking=home.type != "cpu")
        for on_device in norms.values()
    ]
    if known_squares or not parts:
        neutral = math.inf if norm_type < 0 else math.sqrt(known_squares)
        parts.append(torch.full((), neutral, dtype=torch.float64, device=home))
    total = _combine_all(parts, norm_type)
    return total if group is None else _combine_over_ranks(total, norm_type, group)


@torch.no_grad()
def norms_of_shards(gradients: Sequence[Tensor], norm_type: float = 2.0) -> list[Tensor]:
    """Collective over their meshes: returns numbers that have the same norm as these DTensors."""
    if not norm_type > 0:
        raise ValueError(f"for DTensors, norm_type must be above 0, not {norm_type}")
    norms = []
    for (mesh, dims), members in dtensors.by_layout(gradients).items():
        shards = [dtensors.shard_of(gradients[index]) for index in members]
        own = total_norm(shards, norm_type).to(shards[0].device)
        norms.append(dtensors.gather_over_shards(own, mesh, dims))
    return norms


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """Returns a factor of at most 1. As in torch, a NaN norm gives NaN, so that it shows."""
    if norm.is_cpu and norm.dtype == torch.float64:  # Python's arithmetic is quicker to start
        factor = max_norm / (norm.item() + _EPSILON)
        return _on_cpu(1.0 if factor > 1 else factor)
    return (norm + _EPSILON).reciprocal_().mul_(max_norm).clamp_(max=1.0)


@tracing.traced(tracing.Kind.CLIPPING)
@torch.no_grad()
def scale_gradients(gradients: Gradients, factor: Tensor | float) -> None:
    if isinstance(factor, Tensor) and factor.is_cpu:
        factor = factor.item()
    if not isinstance(factor, Tensor) and factor == 1:
        return
    kinds = _by_kind(gradients)
    on_device = {
        device: factor.to(device) if isinstance(factor, Tensor) else factor
        for device in {kind.device for kind, _ in kinds}
    }
    for (device, dtype, is_sparse, is_small), alike in kinds:
        if is_sparse:
            alike = list(map(_torch.stored_values, alike))
        if is_small:
            kernels.scale(alike, float(on_device[device]))
            _torch.increment_versions(alike)
        elif device.type == "cpu":
            number = float(on_device[device])
            for gradient in reversed(alike):  # the norm has left the last ones in the cache
                gradient.mul_(number)
        else:
            _scale_on_gpu(alike, on_device[device], dtype)


def _scale_on_gpu(alike: list[Tensor], factor: Tensor | float, dtype: torch.dtype) -> None:
    if dtype.is_complex:  # the call for lists cannot write to a conjugate view
        for gradient in alike:
            gradient.mul_(factor)
    elif not isinstance(factor, Tensor):
        _torch.foreach_mul_(alike, factor)
    elif dtype.itemsize >= 4:
        _torch.foreach_mul_(alike, factor.to(dtype))
    else:
        # A factor with no dimensions would be rounded to half precision, perhaps to 0.
        single = factor.float()
        vector = single.view(1)
        _torch.foreach_mul_(alike, [vector if each.dim() else single for each in alike])


@layout_cache.by_layout
def _any_float64(gradients: list[Tensor | None]) -> bool:
    return any(g is not None and g.dtype in (torch.float64, torch.complex128) for g in gradients)


def reported(norm: Tensor, gradients: Gradients) -> Tensor:
    """Casts the norm for the script: to float32, unless that trains in float64."""
    return norm if _any_float64(list(gradients)) else norm.float()
