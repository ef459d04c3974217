"""Expresses each ReduceOp as one of the engine's reductions, with a step before or after it."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm import tensors
from dpl.comm.backends.base import Reduction

_OF_ENGINE = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class ReduceOp(NamedTuple):
    name: str
    factor: float | Tensor = 1.0  # this rank's, in PREMUL_SUM

    @classmethod
    def of(cls, op: Any) -> "ReduceOp":
        """Reads torch's ReduceOp, or a member of its enum."""
        name = getattr(op, "op", op).name
        if name != "PREMUL_SUM":
            return cls(name)
        if not hasattr(op, "op"):
            raise ValueError("ReduceOp.PREMUL_SUM needs a factor")
        return cls(name, op.__getstate__()[1])  # the attribute `factor` is newer than torch 2.10

    @property
    def is_bitwise(self) -> bool:
        """The engine has no such reduction, so the ranks exchange their values and `fold` them."""
        return self.name in _BITWISE

    def engines_own(self, dtype: torch.dtype) -> str | None:
        """Names the engine's reduction, if that needs no step before or after it."""
        return None if self._truncates(dtype) else _OF_ENGINE.get(self.name)

    def reduction(self, dtype: torch.dtype, size: int) -> Reduction:
        return tensors.reduction(self.engines_own(dtype) or "sum", dtype, size)

    def before(self, values: Tensor) -> Tensor:
        """Returns what this rank gives to the reduction."""
        if self.is_bitwise and tensors.is_inexact(values.dtype):
            raise TypeError(f"ReduceOp.{self.name} needs integers or bools, not {values.dtype}")
        if self.name != "PREMUL_SUM":
            return values
        if not tensors.is_inexact(values.dtype):
            raise TypeError(f"ReduceOp.PREMUL_SUM needs a floating type, not {values.dtype}")
        factor = (
            self.factor.detach().reshape(()) if isinstance(self.factor, Tensor) else self.factor
        )
        return values.detach() * factor

    def after(self, total: Tensor, size: int) -> Tensor:
        return total.div(size, rounding_mode="trunc") if self._truncates(total.dtype) else total

    def fold(self, rows: Tensor) -> Tensor:
        return reduce(_BITWISE[self.name], rows.unbind())

    def _truncates(self, dtype: torch.dtype) -> bool:
        """The average of integers is rounded toward zero, as by NCCL. Bools have none."""
        return self.name == "AVG" and not tensors.is_inexact(dtype) and dtype != torch.bool
