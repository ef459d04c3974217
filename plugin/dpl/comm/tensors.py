"""Checks the tensors that scripts hand in, and gives backends the plain memory that they need."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import cuda, kernels
from dpl.comm.backends.base import Reduction

OPS = ("sum", "mean", "min", "max", "prod")
# Bools reduce as torch adds and multiplies them: `or` and `and`.
_BOOL_OPS = {"sum": "max", "max": "max", "min": "min", "prod": "min"}


def check(tensor: Tensor, written: bool = False) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"expected a tensor, not a {type(tensor).__name__}; "
            "broadcast_object and allgather_object take other values"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = (
            "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        )
        raise TypeError(f"dpl communicates dense tensors, not {kind} ones; convert it first")
    if (
        cls := type(tensor)
    ) is not Tensor and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"dpl needs plain memory, which a {type(tensor).__name__} does not expose")
    if not (tensor.is_cpu or tensor.device.type == cuda.DEVICE_TYPE):
        raise TypeError(f"dpl communicates tensors on the CPU and on CUDA, not on {tensor.device}")
    if written and not tensor.is_contiguous() and is_expanded(tensor):
        raise ValueError("the result cannot be written to an expanded tensor; clone it first")


def plain(tensor: Tensor) -> Tensor:
    """Returns the values in row-major order: `tensor` itself if it has them so, else a copy."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def is_dense(tensor: Tensor) -> bool:
    """Do its elements fill one run of memory, in whatever order?"""
    return tensor.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def is_expanded(tensor: Tensor) -> bool:
    """Do several of its elements lie at one address, as after `expand`?"""
    return not tensor.is_contiguous() and any(
        length > 1 and stride == 0
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def dense(tensor: Tensor) -> Tensor:
    """Returns the values in one run of memory, for arithmetic in which order does not matter."""
    return tensor if is_dense(tensor) else tensor.contiguous()


def flat(tensor: Tensor) -> Tensor:
    """Returns a dense tensor's elements in memory order. Autograd does not see writes to them."""
    return tensor.data.as_strided((tensor.numel(),), (1,))


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies values, in few kernels. Inference mode spares each tensor autograd's checks."""
    if targets:
        with _torch.inference_mode(True):
            _torch.foreach_copy_(targets, sources)


def weigh(tensor: Tensor, weight: float) -> None:
    """Multiplies in place. A weight of 0 gives zeros, even for values that are not finite."""
    if weight == 0:
        tensor.zero_()
    elif weight != 1:
        tensor.mul_(_as_tensor(weight))


@lru_cache(maxsize=64)
def _as_tensor(number: float) -> Tensor:
    """torch would make this at every call, which takes the host longer than the launch."""
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def by_device_and_dtype(
    tensors: Iterable[Tensor],
) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    grouped = defaultdict(list)
    for tensor in tensors:
        grouped[tensor.device, tensor.dtype].append(tensor)
    return grouped


def write_back(tensor: Tensor, values: Tensor) -> Tensor:
    """Ends an in-place operation on `plain(tensor)`, and lets autograd know of the change."""
    if values is tensor:
        _torch.increment_versions((tensor,))
    else:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(values)
    return tensor


def signature(tensor: Tensor, skip_dims: int = 0) -> tuple[tuple[str, object], ...]:
    """Returns the details of a header that must be equal for two tensors to match."""
    label = "row shape" if skip_dims else "shape"
    shape = tuple(tensor.shape[skip_dims:])
    return (label, shape), ("dtype", tensor.dtype), ("device", tensor.device.type)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def reduction(op: str, dtype: torch.dtype, size: int) -> Reduction:
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}; choose from {', '.join(OPS)}")
    if dtype == torch.bool and op in _BOOL_OPS:
        return Reduction(_BOOL_OPS[op])
    if op == "mean" and not is_inexact(dtype):
        raise TypeError(f"the mean of {dtype} values needs a floating type; convert them first")
    if dtype not in kernels.TYPE_CODES or (dtype.is_complex and op not in ("sum", "mean")):
        raise TypeError(f"dpl cannot take the {op} of {dtype} values; convert them first")
    return Reduction(divisor=size) if op == "mean" else Reduction(op)
