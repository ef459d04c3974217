"""Notices whether the script may have changed gradients of which a bucket has sent a copy.

There are three ways to a gradient's values, and each is watched:

- C++, such as autograd adding to it, raises its version.
- Python may get past the version, through `.data` or `.numpy()`. So the gradient has a class of its
  own for the time, which it loses at its first use of any kind.
- An alias that was made earlier, such as the script's flat buffer, is a user of its memory.

A copy-on-write mark would not do, since CUDA's kernels for lists of tensors write past it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dpl import _torch
from dpl.comm import _native
from dpl.comm.no_compile import no_compile


class _Unused(Tensor):
    @classmethod
    @no_compile
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for value in _torch.tree_leaves((args, kwargs)):
            if type(value) is cls:
                value.__class__ = Tensor  # type: ignore[assignment]
        return func(*args, **(kwargs or {}))


class EditWatch:
    def __init__(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        versions: list[int],
        newest: Tensor | None,
    ) -> None:
        self.gradients, self._parameters, self._versions = gradients, parameters, versions
        # autograd has made them all in this pass. It changes any others in place.
        self.all_new = not any(versions)
        self._unchecked = [] if newest is None else [newest]  # for aliases

    def begin(self) -> None:
        """From here on, any use of the gradients counts as an edit."""
        _native.set_each(self.gradients, "__class__", _Unused)

    def end(self) -> bool:
        """Gives the gradients their class back, and says if they may have been edited.

        So a second call says that they may, as after a pass whose last round has failed.
        """
        gradients = self.gradients
        return _native.end_watch(
            self._parameters, gradients, self._versions, _Unused, Tensor, _torch.version
        ) or _have_alias(self._unchecked, gradients)


def prepare_watch(parameters: list[Tensor], newest: Tensor | None) -> EditWatch | None:
    """Returns None if a gradient is missing, sparse, of a subclass, in a graph, or has an alias.

    `newest` is the parameter that got its gradient last. autograd may still hold an alias of that
    gradient, so it is checked at the end.
    """
    found = _native.read_gradients(parameters, newest, Tensor, _torch.version, *_torch.alias_probe)
    if found is None:
        return None
    gradients, versions, is_shared = found
    last = None if newest is None else newest.grad
    if is_shared and _have_alias([each for each in gradients if each is not last], gradients):
        return None
    return EditWatch(parameters, gradients, versions, last)


def _have_alias(some: list[Tensor], everything: list[Tensor]) -> bool:
    """Gradients may be views of one another's memory, as after `cat`, which is no alias."""
    return _torch.may_have_outside_alias(some) and _torch.may_have_outside_alias(everything)
