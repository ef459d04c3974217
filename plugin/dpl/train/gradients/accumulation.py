"""Remembers what passes under no_sync() have found in `p.grad`, and what they have left there.

Their gradients are later reduced with a share of 1/N. So each pass counts N times its own share:
see `GradientSet.begin_call`. With equal weights that factor is 1.
"""

from itertools import compress, repeat
from operator import is_not

import torch
from torch import Tensor

from dpl import _torch
from dpl.train.layout_cache import gradients_of


class Accumulation:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._earlier: dict[int, Tensor] = {}  # by a parameter's id: what the passes add to
        # After the latest pass: the parameters that had gradients, the gradients, their versions.
        self._left: tuple[list[Tensor], list[Tensor], list[int]] = [], [], []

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
        found = gradients_of(self._parameters)
        exists = list(map(is_not, found, repeat(None)))
        parameters, gradients = (list(compress(each, exists)) for each in (self._parameters, found))
        self._left = parameters, gradients, list(map(_torch.version, gradients))

    def changed_by_script(self) -> bool:
        parameters, gradients, versions = self._left
        is_replaced = any(map(is_not, gradients_of(parameters), gradients))
        return is_replaced or list(map(_torch.version, gradients)) != versions

    def discarded_by_script(self) -> bool:
        return all(g is None or not g.to_dense().any() for g in gradients_of(self._left[0]))

    @torch.no_grad()
    def take_off_earlier(self, amount: float) -> None:
        for parameter in self._parameters:
            earlier = self._earlier.get(id(parameter))
            if earlier is not None and parameter.grad is not None:
                parameter.grad.add_(earlier, alpha=-amount)

    def clear(self) -> None:
        self._earlier, self._left = {}, ([], [], [])
