"""Notes which samples a rank trains on in each step, to explain a difference in the gradients."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from dpl import _torch
from dpl.train.replicas.inventory import is_plain


class StepInputs:
    """The rows of what the step's first module was given, in all its calls during the step."""

    def __init__(self) -> None:
        self.loaded = 0  # samples from dpl's loaders
        self._module: nn.Module | None = None
        self._rows: list[int] = []
        self._row_shapes: set[tuple[int, ...]] = set()

    def add(self, module: nn.Module, arguments: Any) -> None:
        if self._module is not None and module is not self._module:
            return
        with _torch.ignoring_subclasses():  # or the loader would take this for a use of its batch
            tensors = (each for each in _torch.tree_leaves(arguments) if isinstance(each, Tensor))
            first = next((t for t in tensors if is_plain(t) and t.dim() and t.numel()), None)
            if first is not None and torch.func.debug_unwrap(first) is first:  # not under vmap
                self._module = module
                values = first.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                rows = values.view(-1).view(torch.uint8).numpy().reshape(len(first), -1)
                self._rows += (zlib.crc32(row.data) for row in rows)
                self._row_shapes.add(tuple(first.shape[1:]))

    def fields(self) -> dict[str, Any]:
        return {"loaded": self.loaded, "rows": self._rows, "row_shapes": sorted(self._row_shapes)}
