"""Keeps the norm that a reduction gave for free, for as long as it is sure to be right.

Scripts change gradients between backward and step, often through `.data`, which no version counter
sees. So each gradient's memory is marked copy-on-write with no second owner: the first write by any
route then drops the mark, and copies nothing. On CPUs that saves 1 to 3% of a clipped step.
"""

from collections.abc import Sequence

from torch import Tensor

from dpl import _torch

# Below this, measuring a gradient again is quicker than marking it.
LEAST_BYTES = 256 << 10
# Gradients that come to less than this are still in cache at the step.
LEAST_BYTES_IN_ALL = 4 << 20


class NormCache:
    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.squares = 0.0

    def add(self, parameters: Sequence[Tensor], squares: float) -> None:
        for parameter in parameters:
            assert parameter.grad is not None
            _torch.mark_copy_on_write(parameter.grad)
        self.parameters += parameters
        self.squares += squares

    def release(self) -> bool:
        """Takes the marks off, and says whether they were all still there."""
        gradients = [p.grad for p in self.parameters]
        intact = all(
            g is not None and not g.is_sparse and _torch.is_copy_on_write(g) for g in gradients
        )
        for gradient in gradients:
            if gradient is not None and not gradient.is_sparse:
                gradient.data_ptr()
        return intact
