"""One gradient norm over any mix of devices, dtypes and ranks, and clipping to it."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dpl.comm import kernels, tensors
from dpl.comm.operations import Allreduce
from dpl.comm.world import Group, lane_of

_EPSILON = 1e-6  # torch's, so that both clip alike
# Below this size a tensor costs torch more in dispatch than in arithmetic.
_SMALL_BYTES = 128 << 10


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _power_sum(gradients: list[Tensor], norm_type: float) -> Tensor:
    """The sum of |x|^p, or the extreme for an infinite p, in float64 on the gradients' device."""
    first = gradients[0]
    if norm_type == 2 and first.is_cpu and first.dtype in kernels.TYPE_CODES:
        squares = sum(kernels.squared_norms([tensors.dense(g) for g in gradients]))
        return torch.scalar_tensor(squares, dtype=torch.float64, device="cpu")
    wide = torch.promote_types(first.dtype, torch.float32)
    norms = torch.stack(torch._foreach_norm(gradients, norm_type, dtype=wide)).double()
    return _combine(norms if norm_type in (0, math.inf, -math.inf) else norms**norm_type, norm_type)


def _combine(parts: Tensor, norm_type: float) -> Tensor:
    return (
        parts.sum() if math.isfinite(norm_type) else parts.max() if norm_type > 0 else parts.min()
    )


@torch.no_grad()
def total_norm(
    gradients: Sequence[Tensor],
    norm_type: float = 2.0,
    *,
    group: Group | None = None,
    known_squares: float = 0.0,
) -> Tensor:
    """In float64, on a GPU if any gradient is. `known_squares` stands for gradients not listed."""
    sums: dict[torch.device, list[Tensor]] = {}
    for (device, _), alike in tensors.by_device_and_dtype(map(_values, gradients)).items():
        if alike := [gradient for gradient in alike if gradient.numel()]:
            sums.setdefault(device, []).append(_power_sum(alike, norm_type))
    home = next((device for device in sums if device.type != "cpu"), torch.device("cpu"))
    neutral = math.inf if norm_type == -math.inf else known_squares
    parts = [torch.full((), neutral, dtype=torch.float64, device=home)]
    for on_device in sums.values():
        part = on_device[0] if len(on_device) == 1 else _combine(torch.stack(on_device), norm_type)
        parts.append(part.to(home, non_blocking=True))
    total = _combine(torch.stack(parts), norm_type)
    if group is not None:
        op = "sum" if math.isfinite(norm_type) else "max" if norm_type > 0 else "min"
        lane = lane_of(group)
        lane.run(Allreduce(lane, "norm", total, op, "clip_grad_norm_"))
    return total if norm_type in (0, math.inf, -math.inf) else total ** (1 / norm_type)


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """At most 1. NaN for a NaN norm, as in torch, so that the fault shows in every gradient."""
    return (max_norm / (norm + _EPSILON)).clamp_(max=1.0)


@torch.no_grad()
def scale_gradients(gradients: Sequence[Tensor], factor: Tensor) -> None:
    if factor.is_cpu and factor.item() == 1:
        return
    stored = (gradient._values() if gradient.is_sparse else gradient for gradient in gradients)
    for (device, dtype), alike in tensors.by_device_and_dtype(stored).items():
        if not factor.is_cpu:
            torch._foreach_mul_(
                alike, factor.to(device, torch.promote_types(dtype.to_real(), torch.float32))
            )
            continue
        if device.type == "cpu" and dtype in kernels.TYPE_CODES:
            small = [g for g in alike if g.nbytes < _SMALL_BYTES and g.is_contiguous()]
            if small:
                kernels.scale(small, factor.item())
                torch._C._increment_version(small)
                scaled = set(map(id, small))
                alike = [g for g in alike if id(g) not in scaled]
        if alike:
            torch._foreach_mul_(alike, factor.item())


def reported(norm: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """The norm as scripts get it: in float32, unless they train in float64."""
    wide = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients)
    return norm if wide else norm.float()


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    group: Group | None = None,
) -> Tensor:
    """Clips the gradients to one norm, and returns the norm that they had.

    Give `group` where its ranks hold different parameters; the call is then collective.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm}")
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [g for p in {id(p): p for p in listed}.values() if (g := p.grad) is not None]
    norm = total_norm(gradients, float(norm_type), group=group)
    if max_norm != math.inf:
        scale_gradients(gradients, clip_factor(norm, float(max_norm)))
    return reported(norm, gradients)
