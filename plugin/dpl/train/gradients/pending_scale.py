"""Weights a backward pass with no hook on any parameter, by scaling what has accumulated.

Autograd adds each gradient to `p.grad` as it is. For a pass that is to count `f` times, what is
there already is divided by `f` beforehand, and the factor `f` is left *pending*:

    (earlier / f + new) * f  =  earlier + f * new

That is right for any graph. Passes of equal weight need no work in between, and a bucket applies
the factor to its own copy.

Where `p.grad` was None, autograd *adopts* the tensor that backward has made. That may be another
parameter's gradient too, or a buffer that the next pass overwrites, as a CUDA graph's is.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from dpl import _torch
from dpl.train import clipping, layout_cache
from dpl.train.gradients import fusion
from dpl.train.layout_cache import gradients_of

Scalar = Tensor | float  # a tensor stays on its GPU
_COPIED_AT_ONCE = 16  # gradients, which bounds the memory that they take twice


class PendingScale:
    """The parameters' true gradients are `p.grad * factor`."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self.factor: Scalar = 1.0
        self._parts: tuple[Scalar, float] | None = None  # of the factor, from `change_to` on
        self._adopting: dict[int, Tensor] = {}  # the parameters that have had no gradient, by id

    def change_to(self, fraction: Scalar, weight: float) -> bool:
        """Makes what accumulates from now on count `fraction * weight` times, and says if it could.

        If it could not, no factor is left pending, and the caller must scale each new gradient.
        A `fraction` that is a tensor must not be 0.
        """
        if self._parts and is_same(fraction, self._parts[0]) and weight == self._parts[1]:
            return True
        factor = fraction if weight == 1 else fraction * weight
        if is_same(factor, 0) or weight == 0 or not (self._parts or self._can_wait()):
            self.apply()
            return is_same(factor, 1)
        if self._parts is None:
            self._adopting = {id(p): p for p in self._parameters if p.grad is None}
        self._scale(self._parameters, self.factor / factor)
        self.factor, self._parts = factor, (fraction, weight)
        return True

    def _can_wait(self) -> bool:
        """The script's own hooks may take a gradient away, and float16 could overflow."""
        parameters = self._parameters
        # Each parameter has one hook that is the reducer's.
        is_unobserved = _torch.count_hooks_after_accumulating(parameters) <= len(parameters)
        return is_unobserved and not fusion.any_in_float16(parameters)

    def apply(self, slots: Sequence[int] | None = None) -> None:
        """Makes the gradients the true ones. Those outside `slots` are about to be overwritten."""
        if self._parts is not None:
            scaled = self._parameters
            self._scale(scaled if slots is None else layout_cache.pick(scaled, slots), self.factor)
            self.factor, self._parts, self._adopting = 1.0, None, {}

    def copy_adopted(self) -> None:
        """Gives the gradients memory of their own, for a further microbatch to add to."""
        adopted = [p for p in self._adopting.values() if p.grad is not None]
        for start in range(0, len(adopted), _COPIED_AT_ONCE):
            parameters = adopted[start : start + _COPIED_AT_ONCE]
            with torch.enable_grad():  # for a gradient that has a graph
                copies = _torch.foreach_mul(gradients_of(parameters), 1)
            for parameter, copy in zip(parameters, copies, strict=True):
                parameter.grad = copy
                del self._adopting[id(parameter)]

    def _scale(self, parameters: list[Tensor], factor: Scalar) -> None:
        if is_same(factor, 1):
            return
        gradients = gradients_of(parameters)
        for slot in self._not_writable(parameters, gradients):
            gradient, gradients[slot] = gradients[slot], None
            with torch.set_grad_enabled(gradient.requires_grad):
                parameters[slot].grad = (gradient * factor).to(gradient)
        clipping.scale_gradients(gradients, factor)

    def _not_writable(self, parameters: list[Tensor], gradients: list[Tensor | None]) -> list[int]:
        """Lists the slots whose gradients cannot be scaled in place.

        Only an adopted gradient counts as shared. Any other may be a view of the script's buffer,
        and must stay there.
        """
        odd = set()
        if not layout_cache.can_overwrite(gradients):
            held = ((slot, g) for slot, g in enumerate(gradients) if g is not None)
            odd = {slot for slot, g in held if g.is_sparse or g.requires_grad}
        adopted = {
            slot: gradient
            for slot, gradient in (enumerate(gradients) if self._adopting else ())
            if gradient is not None and id(parameters[slot]) in self._adopting and slot not in odd
        }
        return [*odd, *compress(adopted, _torch.may_share_memory(adopted.values()))]


def is_same(first: Scalar, second: Scalar) -> bool:
    """Comparing a tensor's value would wait for its GPU."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return first == second
