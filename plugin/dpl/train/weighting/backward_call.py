"""Describes one call of backward(), and scales the terms of its loss."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.train import graphs
from dpl.train.graphs import Root

if TYPE_CHECKING:
    from dpl.train.step import Stepper


class BackwardCall(NamedTuple):
    """One call of backward()."""

    roots: Sequence[Root]
    gradients: Sequence[Tensor | None]  # of the roots
    inputs: Sequence[Root]  # if there are any, only these get gradients
    hooks: ExitStack  # closed when the call returns

    @property
    def losses(self) -> list[Tensor]:
        """The roots, if all of them are scalars that an operation has made."""
        found = [r for r in self.roots if isinstance(r, Tensor) and r.numel() == 1 and r.grad_fn]
        return found if len(found) == len(self.roots) else []

    def leaves(self) -> Iterator[Any]:
        """Yields the tensors that get a gradient, those nearest to the loss first."""
        if self.inputs:
            return (getattr(getattr(each, "node", 0), "variable", each) for each in self.inputs)
        return (leaf for leaf, _ in graphs.leaves_behind(self.roots))

    def reached(self, steppers: list["Stepper"]) -> list["Stepper"]:
        """Lists the optimizers whose models the call reaches."""
        found = [s for s in steppers if s.replica.inventory.sharded]  # FSDP hides its leaves
        left = {s: set(map(id, s.replica.parameters)) for s in steppers if s not in found}
        for leaf in self.leaves() if left else ():
            for stepper in [each for each, ids in left.items() if id(leaf) in ids]:
                found.append(stepper)
                del left[stepper]
            if not left:
                break
        return found

    def scale(
        self, node: Any, factor: Tensor | float, zero_where: Tensor | bool | None = None
    ) -> None:
        """Multiplies the gradient that enters a term's node, or with `zero_where` what leaves it.

        That is for a division: by a count of 0 it makes NaN, which no earlier factor would remove.
        """
        is_needed = isinstance(factor, Tensor) or not math.isclose(factor, 1, rel_tol=1e-14)
        if is_needed or isinstance(zero_where, Tensor):
            register = node.register_prehook if zero_where is None else node.register_hook
            self.hooks.enter_context(register(partial(_scale, factor, zero_where)))


@no_compile
def _scale(
    factor: Tensor | float,
    zero_where: Tensor | bool | None,
    gradients: Sequence[Tensor | None],
    *_: Any,
) -> Any:
    gradient, *others = gradients
    if gradient is None:
        return None
    scaled = (gradient * factor).to(gradient)
    if zero_where is not None:
        scaled = torch.where(torch.as_tensor(zero_where), 0, scaled)
    return scaled, *others
