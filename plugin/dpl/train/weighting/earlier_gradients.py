"""Tells what a loop over microbatches has added to the gradients from what they held before.

The loop's own part may have to be divided by a count, or be taken out again for a retry. After a
plain zero_grad() nothing was there before, and nothing is copied.
"""

import torch
from torch import Tensor

from dpl.train import clipping, dtensors
from dpl.train.gradients.pending_scale import Scalar, is_same
from dpl.train.group import TrainingGroup
from dpl.train.layout_cache import gradients_of


class EarlierGradients:
    def __init__(self, owner: TrainingGroup) -> None:
        self._owner = owner
        self.reached: dict[int, Tensor] = {}  # the parameters, by their ids
        self._copies: dict[int, Tensor] = {}  # likewise

    def keep(self, parameters: list[Tensor]) -> None:
        """Takes parameters that the loop is about to reach for the first time."""
        self.reached.update(zip(map(id, parameters), parameters, strict=True))
        for key, gradient in self._true_gradients(parameters).items():
            self._copies[key] = gradient.detach().clone()

    @torch.no_grad()
    def scale_added(self, parameters: list[Tensor], factor: Scalar) -> None:
        """Scales what the loop has added to these parameters' gradients."""
        if is_same(factor, 1):
            return
        held = self._true_gradients(parameters)
        pairs = [(held[key], earlier) for key, earlier in self._copies.items() if key in held]
        for gradient, earlier in pairs:
            gradient.sub_(earlier)
        clipping.scale_gradients(list(held.values()), factor)
        for gradient, earlier in pairs:
            gradient.add_(earlier)

    @torch.no_grad()
    def restore(self) -> None:
        for key, gradient in self._true_gradients(list(self.reached.values())).items():
            # In place, since a bucket that has left would keep a dropped gradient's memory in use.
            gradient.zero_()
            if key in self._copies:
                gradient.add_(self._copies[key])

    def clear(self) -> None:
        self.reached, self._copies = {}, {}

    def _true_gradients(self, parameters: list[Tensor]) -> dict[int, Tensor]:
        """Returns the gradients that exist, by their parameters' ids, with no factor pending."""
        held = [parameter for parameter in parameters if parameter.grad is not None]
        for each in self._owner.gradient_sets:
            if not (is_same(each.pending.factor, 1) or each.ids.isdisjoint(map(id, held))):
                each.pending.apply()  # which may replace gradients, so they are read afterwards
        return dict(zip(map(id, held), map(dtensors.shard_of, gradients_of(held)), strict=True))
