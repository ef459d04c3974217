"""Remembers what passes under no_sync() have found in `p.grad`, and what they have left there.

What they leave is later reduced with a share of 1/N. So each of them counts N times its own share:
see `GradientSet.begin_call`. With equal weights that factor is 1.
"""

import torch
from torch import Tensor

from dpl import _torch
from dpl.train.layout_cache import gradients_of


class Accumulation:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._earlier: dict[int, Tensor] = {}  # by the parameter's id: the gradient they add to
        self._left: list[tuple[Tensor, Tensor, int]] = []

    def forget(self, key: int) -> None:
        """Lets go of the parameter with this id."""
        self._earlier.pop(key, None)

    def keep_earlier(self) -> None:
        held = ((id(parameter), parameter.grad) for parameter in self._parameters)
        self._earlier = {key: g.detach().clone() for key, g in held if g is not None}

    @property
    def has_earlier(self) -> bool:
        return bool(self._earlier)

    def drop_earlier_if_changed(self) -> None:
        if self._earlier and self.changed_by_script():
            self._earlier = {}

    def after_pass(self) -> None:
        pairs = zip(self._parameters, gradients_of(self._parameters), strict=True)
        self._left = [(p, g, _torch.version(g)) for p, g in pairs if g is not None]

    def changed_by_script(self) -> bool:
        return any(p.grad is not g or _torch.version(g) != version for p, g, version in self._left)

    def discarded_by_script(self) -> bool:
        return all(p.grad is None or not p.grad.to_dense().any() for p, _, _ in self._left)

    @torch.no_grad()
    def take_off_earlier(self, amount: float) -> None:
        for parameter in self._parameters:
            earlier = self._earlier.get(id(parameter))
            if earlier is not None and parameter.grad is not None:
                parameter.grad.add_(earlier, alpha=-amount)

    def clear(self) -> None:
        self._earlier, self._left = {}, []
