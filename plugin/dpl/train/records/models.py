"""Remembers what one group has trained, for as long as the script keeps it."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


class WrappedModel(NamedTuple):
    model: "weakref.ref[nn.Module]"
    number: int  # among the group's models, from 1. It is the same on all the group's ranks
    recency: int  # among those of all groups: the one that was wrapped last has the highest
    syncs_batch_norm: bool
    microbatches: int  # that a pipeline cuts each share into


class FinalWeights(NamedTuple):
    """What an optimizer had trained when it was dropped, or its process ended."""

    site: str
    advice: str  # for a script whose ranks differ in these
    steps: int
    sums: dict[str, tuple[str, int]]  # see replicas/checksums.py


class GroupModels:
    """The models that a group has wrapped. They may outlast their optimizers."""

    def __init__(self) -> None:
        self.latest: WrappedModel | None = None  # alive or not
        # By an optimizer that is not wrapped: the `Steps` that it has made. See unwrapped.py.
        self.unwrapped = WeakIdKeyDictionary()
        # By another interface's optimizer: what to tell a script that uses torch's SyncBatchNorm.
        self.batch_norm_remedies = WeakIdKeyDictionary()
        # That interface's reducers, and how many of them there have been under each name.
        self.other_reducers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.reducer_names: Counter[Hashable] = Counter()
        self.ddp_verdicts = WeakIdKeyDictionary()  # by the wrapper; see replicas/ddp_wrapper.py
        self.final_weights: dict[Hashable, FinalWeights] = {}  # see replicas/outside_step.py
        self._models: list[WrappedModel] = []
        self._modules_at_wrapping = WeakIdKeyDictionary()
        self._found = WeakIdKeyDictionary()  # what `find` has answered

    @property
    def recency(self) -> int:
        return self.latest.recency if self.latest else 0

    def alive(self) -> list[WrappedModel]:
        return [each for each in self._models if each.model() is not None]

    def add(self, model: nn.Module, recency: int, syncs: bool, microbatches: int) -> None:
        number = self.latest.number + 1 if self.latest else 1
        new = WrappedModel(weakref.ref(model), number, recency, syncs, microbatches)
        self._models, self.latest = [*self.alive(), new], new
        for module in model.modules():
            self._modules_at_wrapping[module] = True
        self._found.clear()

    def has_wrapped(self, module: nn.Module) -> bool:
        """True if the module was in a model when that was wrapped, so its buffers were copied."""
        return module in self._modules_at_wrapping

    def find(self, module: nn.Module) -> tuple[int, str] | None:
        """Returns the recency of the latest model that holds the module, and its name there.

        The module may have come after the wrapping.
        """
        try:
            found: tuple[int, str] | None = self._found[module]
        except KeyError:
            found = self._found[module] = self.find_by_id(id(module))
        return found

    def find_by_id(self, key: int) -> tuple[int, str] | None:
        return next(((r, name) for r, name, each in self._named() if id(each) == key), None)

    def module_named(self, wanted: str) -> nn.Module | None:
        return next((each for _, name, each in self._named() if name == wanted), None)

    def _named(self) -> Iterator[tuple[int, str, nn.Module]]:
        for wrapped in reversed(self._models):
            if (model := wrapped.model()) is not None:
                for path, module in model.named_modules():
                    yield wrapped.recency, f"{path!r} in model {wrapped.number}", module
