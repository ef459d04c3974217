"""Computes one gradient norm over any mix of devices, dtypes and ranks, and scales gradients."""

import math
from collections import defaultdict
from collections.abc import Sequence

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


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _on_cpu(number: float) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _power_sum(gradients: list[Tensor], norm_type: float) -> Tensor:
    """Sums |x|^p, or takes the extreme for an infinite p, in float64 on the same device."""
    wide = torch.promote_types(gradients[0].dtype, torch.float32)
    norms = torch.stack(_torch.foreach_norm(gradients, norm_type, dtype=wide)).double()
    return _combine(norms if norm_type in (0, math.inf, -math.inf) else norms**norm_type, norm_type)


def _combine(parts: Tensor, norm_type: float) -> Tensor:
    return (
        parts.sum() if math.isfinite(norm_type) else parts.max() if norm_type > 0 else parts.min()
    )


def _combine_over_ranks(part: Tensor, norm_type: float, group: Group) -> Tensor:
    """Gathers the parts by a sum, one slot per rank: NCCL's min and max need not keep a NaN."""
    scheduler = scheduler_of(group)
    parts = part.new_zeros(scheduler.size)
    parts[scheduler.rank] = part
    scheduler.run(Allreduce(scheduler, "norm", parts, "sum", "clip_grad_norm_"))
    return _combine(parts, norm_type)


@layout_cache.by_layout
def _small_slots(gradients: list[Tensor]) -> tuple[list[list[int]], list[int]]:
    small: dict[torch.dtype, list[int]] = defaultdict(list)
    others: list[int] = []
    for slot, g in enumerate(gradients):
        plain = g.is_cpu and not g.is_sparse and g.is_contiguous() and g.dtype in kernels.TYPE_CODES
        (small[g.dtype] if plain and g.nbytes < _SMALL_BYTES else others).append(slot)
    return list(small.values()), others


def _small_apart(gradients: Sequence[Tensor]) -> tuple[list[list[Tensor]], list[Tensor]]:
    """Separates the small CPU gradients, which csrc takes in one call per dtype, from the rest."""
    small, others = _small_slots(list(gradients))
    return [layout_cache.pick(gradients, slots) for slots in small], layout_cache.pick(
        gradients, others
    )


@tracing.traced(tracing.Kind.CLIPPING)
@torch.no_grad()
def total_norm(
    gradients: Sequence[Tensor],
    norm_type: float = 2.0,
    *,
    group: Group | None = None,
    known_squares: float = 0.0,
) -> Tensor:
    """Returns the norm in float64, on a GPU if any gradient is.

    `known_squares` is the squared norm of further gradients, which are not listed.
    """
    if norm_type == 2:
        small, gradients = _small_apart(gradients)
        known_squares += sum(sum(kernels.squared_norms(alike)) for alike in small)
    sums: dict[torch.device, list[Tensor]] = {}
    for (device, _), alike in tensors.by_device_and_dtype(map(_values, gradients)).items():
        if norm_type == 2 and device.type == "cpu":
            known_squares += sum(kernels.squared_norms([tensors.dense(g) for g in alike]))
        elif alike := [gradient for gradient in alike if gradient.numel()]:
            sums.setdefault(device, []).append(_power_sum(alike, norm_type))
    if norm_type == 2 and not sums and group is None:
        return _on_cpu(math.sqrt(known_squares))
    home = next((device for device in sums if device.type != "cpu"), torch.device("cpu"))
    if group is not None:
        home = world.device()  # of one type on all ranks, even on one that has no gradient
    neutral = math.inf if norm_type == -math.inf else known_squares
    parts = [torch.full((), neutral, dtype=torch.float64, device=home)]
    for on_device in sums.values():
        part = on_device[0] if len(on_device) == 1 else _combine(torch.stack(on_device), norm_type)
        parts.append(part.to(home, non_blocking=home.type != "cpu"))
    total = _combine(torch.stack(parts), norm_type)
    if group is not None:
        total = _combine_over_ranks(total, norm_type, group)
    return total if norm_type in (0, math.inf, -math.inf) else total ** (1 / norm_type)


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
    return (max_norm / (norm + _EPSILON)).clamp_(max=1.0)


@tracing.traced(tracing.Kind.CLIPPING)
@torch.no_grad()
def scale_gradients(gradients: Sequence[Tensor], factor: Tensor) -> None:
    if factor.is_cpu and factor.item() == 1:
        return
    small, gradients = _small_apart(gradients)
    for alike in small:
        kernels.scale(alike, factor.item())
        _torch.increment_versions(alike)
    stored = (
        _torch.stored_values(gradient) if gradient.is_sparse else gradient for gradient in gradients
    )
    grouped = tensors.by_device_and_dtype(stored)
    on_device = {device: factor.to(device) for device in {device for device, _ in grouped}}
    for (device, dtype), alike in grouped.items():
        if device.type == "cpu":
            for gradient in reversed(alike):  # the norm has left the last ones in the cache
                gradient.mul_(on_device[device].item())
        elif dtype.to_real().itemsize >= 4:
            _torch.foreach_mul_(alike, on_device[device].to(dtype))
        else:
            # A factor with no dimensions would be rounded to half precision, perhaps to 0.
            single = on_device[device].float()
            for gradient in alike:
                gradient.mul_(single.view((1,) * gradient.dim()))


@layout_cache.by_layout
def _any_float64(gradients: list[Tensor]) -> bool:
    return any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients)


def reported(norm: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """Casts the norm for the script: to float32, unless that trains in float64."""
    return norm if _any_float64(list(gradients)) else norm.float()
