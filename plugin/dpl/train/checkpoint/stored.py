"""Declares what a store gives to `restore`: outlines of state, whose tensors are still on disk."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.errors import DplError
from dpl.train.checkpoint import generators
from dpl.train.checkpoint.chunks import Chunk, Shape
from dpl.train.replicas.inventory import is_plain


class StoredTensor(NamedTuple):
    source: Any  # where the store finds the values; or a tensor, if it has had to read it whole
    shape: Shape | None  # None if it is not dense, as a sparse tensor, and so cannot be cut
    dtype: torch.dtype
    strides: Shape | None = None  # None for row-major order
    is_parameter: bool = False
    requires_grad: bool = False
    attributes: dict[str, Any] | None = None
    on_gpu: bool = False  # when it was saved
    stays_plain: bool = False  # it was no DTensor, although its parameter was one

    @classmethod
    def holding(cls, tensor: Tensor, **facts: Any) -> "StoredTensor":
        return cls(tensor, tuple(tensor.shape) if is_plain(tensor) else None, tensor.dtype, **facts)


class Saved(NamedTuple):
    """This rank's state of one object."""

    outline: Any  # what `load_state_dict` takes, with a `StoredTensor` for each tensor
    own_keys: Collection[str] = ()  # a model's entries that were saved for each rank
    needs_same_ranks: str | None = None  # names a part for which no other rank's can stand in
    optimizer: dict[str, list[str]] | None = None  # see optimizer_state.identity_of


class Checkpoint(ABC):
    """A checkpoint that is open on all ranks, and whose checksums are right."""

    path: Path
    size: int  # of the job that saved it
    objects: Collection[str]
    values: Collection[str]

    @abstractmethod
    def saved(self, name: str, target: Any) -> Saved:
        """May be collective. `target` is None for a plain value."""

    @abstractmethod
    def generators(self) -> tuple[int, generators.States]:
        """Returns a rank and its generators: this rank if they were saved, else the first one."""

    @abstractmethod
    def read(self, wanted: Iterable[tuple[Chunk, StoredTensor]]) -> None:
        """Collective: overwrites each chunk's values with that box of its stored tensor."""

    def misfit(self, name: str, problem: str) -> DplError:
        return DplError(f"{name!r} does not fit {self.path}: {problem}")
