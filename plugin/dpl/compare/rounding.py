"""Sees in which dtypes a script computes, and can make it round otherwise.

Both happen in the matrix products and convolutions, since those show what autocast, FSDP's mixed
precision and the script's own casts come to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.compare.operators import Kernel, Overrides
from dpl.train.replicas.inventory import is_plain

_PRODUCTS = "mm", "addmm", "bmm", "convolution"
_LOSS_SCALE = 2048.0
_SCRAMBLE = 10007.0  # the sine of so large a multiple of a mantissa is as good as random


class Rounding:
    def __init__(self, overrides: Overrides, otherwise: bool) -> None:
        self.dtypes: set[torch.dtype] = set()
        self._otherwise = otherwise
        for name in _PRODUCTS:
            overrides.below_autograd(name, self._product)
        if otherwise:
            overrides.casts(_cast)

    def _product(self, earlier: Kernel, *args: Any, **kwargs: Any) -> Tensor:
        """Another order of summation moves a value by some units in its last place.

        In half precision it is one at most, since the sums are taken in float32.
        """
        result: Tensor = earlier(*args, **kwargs)
        if _has_floats(result):
            self.dtypes.add(result.dtype)
            if self._otherwise:
                _disturb(result, 64 if result.itemsize > 2 else 0.5)
        return result


def _cast(earlier: Kernel, tensor: Tensor, **kwargs: Any) -> Tensor:
    """A share's mean has another divisor, so its gradient is rounded otherwise from the start."""
    result: Tensor = earlier(tensor, **kwargs)
    if _torch.current_task() != -1 and _has_floats(result) and result.itemsize < tensor.itemsize:
        _disturb(result.data, 2)
    return result


def _has_floats(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1 and is_plain(tensor)


def _disturb(tensor: Tensor, units: float) -> None:
    """As with real rounding, equal values get equal errors, which add up in a sum."""
    values = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    errors = values.frexp().mantissa.mul_(_SCRAMBLE).sin_()
    tensor.copy_(errors.mul_(units * torch.finfo(tensor.dtype).eps).add_(1).mul_(values))


@contextmanager
def lower_loss_scale() -> Iterator[None]:
    """A GradScaler starts too high, and skips steps. A share overflows sooner than a whole batch,
    so the two runs would skip different ones.
    """
    scaler: Any = torch.amp.GradScaler
    earlier = scaler.__init__

    def start_lower(
        self: Any, device: str = "cuda", init_scale: float = _LOSS_SCALE, *args: Any, **kwargs: Any
    ) -> None:
        earlier(self, device, min(init_scale, _LOSS_SCALE), *args, **kwargs)

    scaler.__init__ = start_lower
    try:
        yield
    finally:
        scaler.__init__ = earlier
