"""Weights a backward pass with no hook on any parameter, by scaling what has accumulated.

Autograd adds each gradient to `p.grad` as it is. For a pass that is to count `f` times, what is
there already is divided by `f` beforehand, and the factor `f` is left *pending*:

    (earlier / f + new) * f  =  earlier + f * new

That is right for any graph. Passes of equal weight need no work in between, and a bucket applies
the factor to its own copy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import tensors
from dpl.train import clipping, layout_cache
from dpl.train.gradients import fusion

Factor = Tensor | float  # a tensor stays on its GPU, and is never 0


class PendingScale:
    """The parameters' true gradients are `p.grad * factor`."""

    def __init__(self, parameters: list[Tensor], own_hooks: int) -> None:
        """dpl has put `own_hooks` on each parameter, to run once its gradient has accumulated."""
        self.parameters, self._own_hooks = parameters, own_hooks
        self.factor: Factor = 1.0
        self._parts: tuple[Factor, float] = 1.0, 1.0

    def change_to(self, fraction: Factor, weight: float = 1.0) -> bool:
        """Makes what accumulates from now on count `fraction * weight` times, and says if it could.

        If it could not, no factor is left pending, and the caller must scale each new gradient.
        """
        if is_same(fraction, self._parts[0]) and weight == self._parts[1]:
            if _torch.current_task() == -1:
                _scale(self.parameters, 1.0)
            return True
        factor = fraction if weight == 1 else fraction * weight
        if is_same(factor, 0) or weight == 0 or not self._can_wait():
            self.apply()
            return False
        _scale(self.parameters, self.factor / factor)
        self.factor, self._parts = factor, (fraction, weight)
        return True

    def _can_wait(self) -> bool:
        """The script's own hooks may take a gradient away, and float16 could overflow."""
        hooks = _torch.count_hooks_after_accumulating(self.parameters)
        is_unobserved = hooks <= self._own_hooks * len(self.parameters)
        return is_unobserved and not _has_float16(self.parameters)

    def apply(self, slots: Sequence[int] | None = None) -> None:
        """Makes the gradients the true ones. Those outside `slots` are about to be overwritten."""
        if not is_same(factor := self.factor, 1):
            parameters = self.parameters
            _scale(parameters if slots is None else layout_cache.pick(parameters, slots), factor)
        self.factor, self._parts = 1.0, (1.0, 1.0)


def is_same(first: Factor, second: Factor) -> bool:
    """Comparing a tensor's value would wait for its GPU."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return first == second


@layout_cache.by_layout
def _has_float16(parameters: list[Tensor]) -> bool:
    return any(parameter.dtype is torch.float16 for parameter in parameters)


def _scale(parameters: list[Tensor], factor: Factor) -> None:
    """Also parts gradients that share their memory, since autograd would add to that twice."""
    gradients = layout_cache.gradients_of(parameters)
    with _torch.ignoring_subclasses():  # or a bucket would take a mere look for an edit
        for slot in () if layout_cache.can_overwrite(gradients) else _not_writable(gradients):
            gradient, gradients[slot] = gradients[slot], None
            with torch.set_grad_enabled(gradient.requires_grad):
                parameters[slot].grad = (gradient * factor).to(gradient)
        clipping.scale_gradients(gradients, factor)


def _not_writable(gradients: list[Tensor | None]) -> list[int]:
    dense = {slot: g for slot, g in enumerate(gradients) if g is not None and not g.is_sparse}
    shared = fusion.overlapping([g for g in dense.values() if tensors.is_dense(g)])
    return [
        slot
        for slot, g in enumerate(gradients)
        if g is not None and (g.is_sparse or g.requires_grad or id(g) in shared)
    ]
