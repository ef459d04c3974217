"""Asks for a reset of the communicators when a watched model switches between train and eval.

torch has no hook for that, and an attribute on the model would travel with its copies and pickles.
So the first use wraps `nn.Module.train` itself.
"""

import functools

from torch import nn

from dpl.comm import world
from dpl.train.group import all_steppers


@functools.cache
def wrap_train() -> None:
    plain_train = nn.Module.train

    @functools.wraps(plain_train)
    def train(self: nn.Module, mode: bool = True) -> nn.Module:
        if mode != self.training and _is_watched(self) and world.is_initialized():
            for scheduler in list(world.engine().schedulers.values()):
                scheduler.request_reset()
        return plain_train(self, mode)

    nn.Module.train = train  # type: ignore[assignment,method-assign]


def _is_watched(module: nn.Module) -> bool:
    return any(
        stepper.settings.reset_on_mode_change and id(module) in stepper.replica.inventory.modules
        for stepper in all_steppers()
    )
