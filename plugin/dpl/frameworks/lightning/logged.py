"""Gives a LightningModule's `log` the whole batch's value, on every rank.

Early stopping, the choice of checkpoints and schedulers then decide alike on all ranks.
"""

import inspect
from functools import partial
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

import dpl
from dpl.comm.no_compile import no_compile
from dpl.frameworks.lightning.loops import Loops
from dpl.train.losses.loss_terms import read_head
from dpl.train.sums import sum_over_ranks

COMBINED = "dpl"  # as the group of a logged value, tells the strategy that it needs no reduction
_ARGUMENTS = list(inspect.signature(LightningModule.log).parameters)[1:]


class CombinedLog:
    """Hides the method on one module. A copy or a pickle of that module gets the plain one."""

    def __init__(self, module: LightningModule, loops: Loops) -> None:
        self._module, self._loops = module, loops

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._module).log, self._module)

    @no_compile
    def __call__(self, *args: Any, **given: Any) -> None:
        given.update(zip(_ARGUMENTS, args, strict=False))
        value = given.get("value")
        is_scalar = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        is_own = given.get("rank_zero_only") or given.get("sync_dist_group") is not None
        if is_scalar and not is_own and dpl.size() > 1:  # a torchmetrics Metric combines itself
            given |= self._combined(given) | {"sync_dist": True, "sync_dist_group": COMBINED}
        type(self._module).log(self._module, **given)

    def _combined(self, given: dict[str, Any]) -> dict[str, Any]:
        loops, name = self._loops, f"self.log({given['name']!r})"
        value = torch.as_tensor(given["value"], device=self._module.device)
        dtype = value.dtype if value.dtype == torch.float64 else torch.get_default_dtype()
        own = value.detach().reshape(1).to(torch.float64, copy=True)
        reduction = given.get("reduce_fx", "mean")
        reduction = getattr(reduction, "__name__", reduction).lower()
        if reduction in ("max", "min"):  # filler is one of the batch's samples, and changes neither
            return {"value": dpl.allreduce(own, reduction).to(dtype)}
        # Outside a batch, only sync_dist says that the value is this rank's part of a sum.
        if reduction == "sum" and (loops.is_in_batch or given.get("sync_dist")):
            own = own.zero_() if loops.is_filler else own
            return {"value": sum_over_ranks(own, "average", None, name).to(dtype)}

        size = given.get("batch_size")
        samples = 1 if loops.samples is None else loops.samples
        samples = samples if size is None or loops.is_filler else size
        terms = own.repeat(3)
        terms[1].fill_(_count_of(value, samples) if samples and size is None else samples)
        terms[2].fill_(samples)
        terms[0] = torch.where(terms[1] == 0, 0, own[0] * terms[1])  # a mean over nothing is NaN
        total, count, everyones = sum_over_ranks(terms, "average", None, name).unbind()
        return {"value": (total / count).to(dtype), "batch_size": everyones.to(dtype)}


def _count_of(value: Tensor, samples: int) -> Tensor | float:
    """Returns what a training loss is a mean over, such as its tokens."""
    if value.grad_fn is None or not torch.is_grad_enabled():
        return samples
    head = read_head(value)
    return head.means[0].weight if len(head.means) == 1 and not head.others else samples
