"""Reduces many gradients in few calls, where they lie. For use inside a running operation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import tensors
from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.builders import SparseEntries
from dpl.train.gradients.agreement import CONTIGUOUS, Sparse, Storage

COMPRESSIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
Replaced = list[tuple[Tensor, Tensor]]  # parameters, with the gradients that `conform` took away
# CUDA's and MKL's kernels add in another order when a tensor starts off such a border. A gradient
# may lie in a bucket on one rank and in memory of its own on another, and must give the same bits.
ALIGNMENT_BYTES = 256
_COMPRESSED_RUN_BYTES = 16 << 20
_DTYPES = attrgetter("dtype", "grad_dtype")
# float16 ends at 2^16. This leaves room for shares that add up to a little more than 1.
_FLOAT16_TARGET_EXPONENT = 14


def storage_of(gradient: Tensor | None) -> Storage:
    if gradient is None:
        return None
    if gradient.is_sparse:
        return Sparse(gradient.sparse_dim())
    if gradient.is_contiguous() or not tensors.is_dense(gradient):
        return CONTIGUOUS
    return gradient.stride()


def strides_of(shape: torch.Size, storage: Storage) -> tuple[int, ...]:
    return storage if isinstance(storage, tuple) else torch.empty(shape, device="meta").stride()


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def any_in_float16(parameters: Sequence[Tensor]) -> bool:
    """Says whether any parameter is in float16, or has its gradient in float16."""
    return torch.float16 in chain.from_iterable(map(_DTYPES, parameters))


def conform(parameter: Tensor, storage: Storage) -> Tensor:
    """Gives the parameter a gradient that is stored as agreed, and safe to overwrite."""
    held = parameter.grad
    gradient = torch.empty_strided(
        parameter.shape,
        strides_of(parameter.shape, storage),
        dtype=gradient_dtype(parameter),
        device=parameter.device,
    )
    if held is None:
        gradient.zero_()
    else:
        # After backward(create_graph=True), the copy keeps this rank's graph under the whole
        # batch's values. Differentiating it and reducing again gives the whole batch's result.
        with torch.set_grad_enabled(held.requires_grad):
            gradient.copy_(held.to_dense())
    parameter.grad = gradient
    return gradient


def align(parameters: Iterable[Tensor], among: Iterable[Tensor]) -> None:
    """Gives a gradient memory of its own, if it is a slice that starts off a border.

    autograd hands over such slices after `cat`. A slice stays where it is if anything but the
    gradients of `among` uses its memory, since that may be the script's own buffer.
    """
    off = [
        (p, g) for p, g in _dense(parameters) if g.storage_offset() * g.itemsize % ALIGNMENT_BYTES
    ]
    if not off:
        return
    by_memory = defaultdict(list)
    for _, gradient in _dense(among):
        by_memory[gradient.untyped_storage().data_ptr()].append(gradient)
    private = {key for key, views in by_memory.items() if not _torch.may_have_outside_alias(views)}
    for parameter, gradient in off:
        if gradient.untyped_storage().data_ptr() in private:
            parameter.grad = gradient.clone()


def _dense(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(p, g) for p in parameters if (g := p.grad) is not None and not g.is_sparse]


def put_back(replaced: Replaced) -> None:
    """Moves the results into the earlier tensors, which may be views of the script's own buffer.

    Those that cannot hold a result stay replaced, as when autograd gave two parameters one tensor.
    """
    writable = [
        (parameter, earlier)
        for parameter, earlier in replaced
        if not (earlier.is_sparse or earlier.requires_grad or tensors.is_expanded(earlier))
    ]
    shared = _overlapping([earlier for _, earlier in writable if tensors.is_dense(earlier)])
    for parameter, earlier in writable:
        if id(earlier) not in shared and parameter.grad is not None:
            parameter.grad = earlier.copy_(parameter.grad)


def _overlapping(dense: list[Tensor]) -> set[int]:
    """Returns the ids of the tensors that share memory with another."""
    found, reach, furthest = set(), 0, 0
    for start, end, key in sorted((t.data_ptr(), t.data_ptr() + t.nbytes, id(t)) for t in dense):
        if start < reach:
            found |= {key, furthest}
        if end > reach:
            reach, furthest = end, key
    return found


def reduce_dense(
    comm: Communicator,
    gradients: Sequence[Tensor],
    share: float,
    compression: torch.dtype | None = None,
    norm: bool = False,
) -> float | None:
    """Reduces gradients of one device and dtype. Returns their squared norm, if that came free."""
    if compression is None or gradients[0].dtype not in (torch.float32, torch.float64):
        return comm.allreduce(gradients, Reduction(weight=share, norm=norm, narrow=True))
    with torch.no_grad():
        for run in _runs(gradients):
            _reduce_compressed(comm, run, share, compression)
    return None


def _runs(gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields flat views, in batches that bound the memory of the compressed copy."""
    run: list[Tensor] = []
    filled = 0
    for gradient in gradients:
        flat = tensors.flat(gradient)
        for part in flat.split(_COMPRESSED_RUN_BYTES // flat.itemsize):
            run.append(part)
            filled += part.nbytes
            if filled >= _COMPRESSED_RUN_BYTES:
                yield run
                run, filled = [], 0
    if filled:
        yield run


def _reduce_compressed(
    comm: Communicator, parts: list[Tensor], share: float, dtype: torch.dtype
) -> None:
    wide = parts[0] if len(parts) == 1 else torch.cat(parts)
    scale = _scale_into_float16(comm, wide, share) if dtype == torch.float16 else None
    narrow = torch.empty_like(wide, dtype=dtype)
    torch.mul(wide, share if scale is None else scale * share, out=narrow)
    comm.allreduce([narrow], Reduction(weight=float(share != 0), narrow=True))
    wide.copy_(narrow)
    if scale is not None:
        wide /= scale
    if len(parts) > 1:
        _torch.foreach_copy_(parts, wide.split([len(part) for part in parts]))


def _scale_into_float16(comm: Communicator, values: Tensor, share: float) -> Tensor:
    """Agrees on a power of two that neither overflows float16 nor flushes small values."""
    low, high = values.aminmax()
    peak = torch.maximum(-low, high).nan_to_num(0, 0) if share else torch.zeros_like(low)
    comm.allreduce([peak], Reduction("max"))
    exponent = (_FLOAT16_TARGET_EXPONENT - torch.frexp(peak).exponent).clamp(-120, 120)
    return torch.ldexp(torch.ones_like(peak), exponent)


def reduce_sparse(comm: Communicator, parameter: Tensor, storage: Sparse, share: float) -> None:
    """Replaces a sparse gradient with the sum of all ranks', each weighted by its share."""
    if share and parameter.grad is not None:
        indices, values = SparseEntries.of(parameter.grad.detach().coalesce())
        own = SparseEntries(indices, values * share)
    else:
        own = SparseEntries.empty(parameter.shape, storage.dims, parameter.dtype, parameter.device)
    total = own.allreduce(comm, comm.compare(len(own.values)))
    parameter.grad = total.to_tensor(parameter.shape).coalesce()
