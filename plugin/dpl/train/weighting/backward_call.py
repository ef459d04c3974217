"""Describes one call of backward(), and scales the terms of its loss."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.train import graphs
from dpl.train.graphs import Root
from dpl.train.replicas.local import is_local

if TYPE_CHECKING:
    from dpl.train.step import Stepper


class BackwardCall(NamedTuple):
    """One call of backward()."""

    roots: Sequence[Root]
    gradients: list[Tensor | None]  # of the roots, as autograd will get them
    inputs: Sequence[Root]  # if there are any, only these get gradients
    hooks: ExitStack  # closed when the call returns

    @property
    def is_nested(self) -> bool:
        """True for a part of another pass, as under reentrant checkpointing."""
        return _torch.current_task() != -1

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

    def accumulating_nodes(self) -> Iterator[tuple[Tensor, Any]]:
        """Yields the leaves that get a gradient, each with the node that accumulates it."""
        found = graphs.leaves_behind(self.roots)
        wanted = set(map(id, self.leaves())) if self.inputs else None
        return found if wanted is None else (pair for pair in found if id(pair[0]) in wanted)

    def hides_parameters(self) -> bool:
        """True if all that the call can train lies inside reentrant checkpoints.

        Their graphs exist only during backward. A model whose outer layers are frozen, as with
        LoRA, then shows no parameter that the ranks share.
        """
        if any(isinstance(leaf, nn.Parameter) and not is_local(leaf) for leaf in self.leaves()):
            return False
        return _torch.ReentrantNode in map(type, graphs.nodes_behind(self.roots))

    def reached(self, steppers: list["Stepper"]) -> list["Stepper"]:
        """Lists the optimizers whose models the call reaches, or all if its graph hides that."""
        found = [s for s in steppers if s.replica.inventory.sharded]  # FSDP hides its leaves
        left = {s: set(map(id, s.replica.parameters)) for s in steppers if s not in found}
        for leaf in self.leaves() if left else ():
            for stepper in [each for each, ids in left.items() if id(leaf) in ids]:
                found.append(stepper)
                del left[stepper]
            if not left:
                break
        return steppers if left and not found and self.hides_parameters() else found

    def scale(self, node: Any, factor: Tensor | float) -> None:
        """Multiplies the gradient that enters a term's node."""
        if isinstance(factor, Tensor) or not math.isclose(factor, 1, rel_tol=1e-14):
            self.hooks.enter_context(node.register_prehook(partial(_scale, factor)))

    def replace_division(self, node: Any, factor: Tensor | float) -> None:
        """Has a division's node multiply its gradient by `factor`, rather than divide it.

        This rank's count may be 0, and no further factor would mend that quotient.
        """
        self.hooks.enter_context(node.register_hook(partial(_multiply_instead, factor)))


def is_parameter(leaf: Tensor, steppers: list["Stepper"]) -> bool:
    """An optimizer may also hold plain tensors."""
    held = (p for each in steppers for p in chain(each.replica.optimized, each.replica.local))
    return isinstance(leaf, nn.Parameter) or any(leaf is p for p in held)


@no_compile
def _scale(factor: Tensor | float, gradients: Sequence[Tensor | None]) -> Any:
    gradient, *others = gradients
    return None if gradient is None else ((gradient * factor).to(gradient), *others)


@no_compile
def _multiply_instead(
    factor: Tensor | float, quotients: Sequence[Tensor | None], gradients: Sequence[Tensor]
) -> Any:
    quotient, *others = quotients
    if quotient is None:
        return None
    # Where a later division is by 0, the factor is 0 and the gradient is infinite.
    if isinstance(factor, Tensor):
        scaled = torch.where(factor == 0, 0, gradients[0] * factor)
    else:
        scaled = gradients[0] * factor if factor else torch.zeros_like(quotient)
    return scaled.to(quotient).reshape(quotient.shape), *others
