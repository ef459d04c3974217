"""Notices whether the script may have changed gradients of which a bucket has sent a copy.

There are three ways to a gradient's values, and each is watched:

- C++, such as autograd adding to it, raises its version.
- Python may get past the version, through `.data` or `.numpy()`. So the gradient has a class of its
  own for the time, which it loses at its first use of any kind.
- An alias that was made earlier, such as the script's flat buffer, is a user of its memory.

A copy-on-write mark would not do, since CUDA's kernels for lists of tensors write past it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from operator import attrgetter, is_, is_not
from typing import Any

from torch import Tensor

from dpl import _torch
from dpl.comm.no_compile import no_compile
from dpl.train.layout_cache import set_each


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


_requires_grad = attrgetter("requires_grad")


def can_watch(gradients: list[Tensor], newest: Tensor | None) -> bool:
    if set(map(type, gradients)) != {Tensor} or any(map(_requires_grad, gradients)):
        return False
    # autograd may still hold an alias of the newest, so that one is checked at the end.
    earlier = list(filter(partial(is_not, newest), gradients))
    return not (_torch.may_have_outside_alias(earlier) and _torch.may_have_outside_alias(gradients))


class EditWatch:
    def __init__(self, gradients: list[Tensor], newest: Tensor | None) -> None:
        """Takes the arguments for which `can_watch` has returned True."""
        self.gradients = gradients
        self._unchecked = [] if newest is None else [newest]  # for aliases
        self._versions = list(map(_torch.version, gradients))
        # Whether autograd made them all in this pass. It changes any others in place.
        self.all_new = not any(self._versions)
        self._edited: bool | None = None
        set_each(gradients, "__class__", repeat(_Unused))

    def end(self) -> None:
        """Gives the gradients their class back. May be repeated."""
        if self._edited is not None:
            return
        used = set(map(type, self.gradients)) != {_Unused}
        set_each(self.gradients, "__class__", repeat(Tensor))
        self._edited = (
            used
            or list(map(_torch.version, self.gradients)) != self._versions
            or (
                _torch.may_have_outside_alias(self._unchecked)
                and _torch.may_have_outside_alias(self.gradients)
            )
        )

    def saw_edits(self, present: Iterable[Tensor | None]) -> bool:
        """Ends the watch, and says if it saw an edit. `present` is what the parameters hold now."""
        self.end()
        return self._edited or not all(map(is_, present, self.gradients))
