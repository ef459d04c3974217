"""Keeps passes under no_sync() exact when their weights differ from pass to pass.

What such passes leave in `p.grad` is later reduced with a share of 1/N. So each incoming gradient
is scaled by N times its pass's share before it is accumulated. With equal weights that factor is 1,
and no hook is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError

_COMPILED_AUTOGRAD = (
    "compiled autograd runs none of autograd's nodes, which dpl needs to weight this pass under "
    "no_sync(). Leave no_sync() out, or accumulate with dpl.MicrobatchLoader."
)


@contextmanager
def requiring_grad(parameter: Tensor) -> Iterator[None]:
    """Lets a frozen parameter be hooked. torch refuses that, but keeps a hook once it is there."""
    frozen = not parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        yield
    finally:
        parameter.requires_grad_(not frozen)


class Accumulation:
    """Scales the gradients of local passes, and remembers what those passes found and left."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.factor = 1.0
        self._earlier: dict[int, Tensor] = {}  # by the parameter's id: the gradient they add to
        self._parameters = parameters
        self._left: list[tuple[Tensor, Tensor, int]] = []
        # By the parameter's id: the calls that remove its own hook, and that of its node.
        self._hooks: dict[int, Callable[[], None]] = {}
        self._node_hooks: dict[int, Callable[[], None]] = {}

    def intercept(self, on_gradient: Callable[[], None]) -> None:
        """Scales gradients from now until `clear`. `on_gradient` runs before each accumulates."""

        @no_compile
        def scale(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None] | None:
            on_gradient()
            if self.factor == 1 or gradients[0] is None:
                return None
            return (gradients[0] * self.factor if self.factor else None,)

        # The scaling belongs on the accumulating node, which autograd.grad does not run. But a node
        # keeps the stream on which it was made, so dpl must neither make nor hold one. The tensor's
        # hook runs just before the node's hooks, and finds the node that the forward pass has made.
        @no_compile
        def hook_node(key: int, gradient: Tensor) -> None:
            if (node := _torch.current_node()) is None:
                raise DplError(_COMPILED_AUTOGRAD)
            if key in self._node_hooks:
                self._node_hooks[key]()
            self._node_hooks[key] = node.register_prehook(scale).remove

        for parameter in self._parameters if len(self._hooks) < len(self._parameters) else ():
            if (key := id(parameter)) not in self._hooks:
                with requiring_grad(parameter):
                    self._hooks[key] = _torch.hook_gradient(parameter, partial(hook_node, key))

    @torch.no_grad()
    def scale_late(self, parameters: list[Tensor]) -> None:
        """Scales gradients that were made before their parameters had hooks."""
        for parameter in parameters if self.factor != 1 else ():
            assert parameter.grad is not None
            parameter.grad = parameter.grad * self.factor if self.factor else None

    def forget(self, key: int) -> None:
        """Lets go of the parameter with this id."""
        for hooks in self._hooks, self._node_hooks:
            if key in hooks:
                hooks.pop(key)()
        self._earlier.pop(key, None)

    def keep_earlier(self) -> None:
        held = ((id(parameter), parameter.grad) for parameter in self._parameters)
        self._earlier = {key: g.detach().clone() for key, g in held if g is not None}

    @property
    def has_earlier(self) -> bool:
        return bool(self._earlier)

    def drop_earlier_if_changed(self) -> None:
        if self.changed_by_script():
            self._earlier = {}

    def after_pass(self) -> None:
        self._left = [
            (p, g, _torch.version(g)) for p in self._parameters if (g := p.grad) is not None
        ]

    def changed_by_script(self) -> bool:
        return any(p.grad is not g or _torch.version(g) != version for p, g, version in self._left)

    def discarded_by_script(self) -> bool:
        return all(p.grad is None or not p.grad.to_dense().any() for p, _, _ in self._left)

    @torch.no_grad()
    def take_off_earlier(self, amount: float) -> None:
        for parameter in self._parameters:
            earlier = self._earlier.get(id(parameter))
            if earlier is not None and parameter.grad is not None:
                parameter.grad.add_(earlier, alpha=-amount)

    def clear(self) -> None:
        for key in list(self._hooks):
            self.forget(key)
        self.factor, self._earlier, self._left = 1.0, {}, []
