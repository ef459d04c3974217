"""Remembers what one group has trained, for as long as the script keeps it."""

import weakref

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


class GroupModels:
    """The models that a group has wrapped. They may outlast their optimizers."""

    def __init__(self) -> None:
        self.recency = 0  # the group that has wrapped a model last has the highest
        # By an optimizer that is not wrapped: the `Steps` that it has made. See unwrapped.py.
        self.unwrapped = WeakIdKeyDictionary()
        # By another interface's optimizer: what to tell a script that uses torch's SyncBatchNorm.
        self.batch_norm_remedies = WeakIdKeyDictionary()
        self._models: list[weakref.ref[nn.Module]] = []
        self._modules_at_wrapping = WeakIdKeyDictionary()
        self._is_held = WeakIdKeyDictionary()  # what `holds` has answered

    def __bool__(self) -> bool:
        return any(model() is not None for model in self._models)

    def add(self, model: nn.Module, recency: int) -> None:
        self._models = [each for each in self._models if each() is not None] + [weakref.ref(model)]
        for module in model.modules():
            self._modules_at_wrapping[module] = True
        self._is_held.clear()
        self.recency = recency

    def has_wrapped(self, module: nn.Module) -> bool:
        """True if the module was in a model when that was wrapped, so its buffers were copied."""
        return module in self._modules_at_wrapping

    def holds(self, module: nn.Module) -> bool:
        """True if the module is in one of the models, even if it came after the wrapping."""
        if module not in self._is_held:
            alive = [model for each in self._models if (model := each()) is not None]
            self._is_held[module] = any(module is m for model in alive for m in model.modules())
        return bool(self._is_held[module] and self)
