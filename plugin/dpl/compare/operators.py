"""Overrides operators of torch in its dispatcher, which every thread and device goes through."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from dpl import _torch
from dpl.comm.no_compile import no_compile

Kernel = Callable[..., Any]


class Overrides:
    """A replacement gets the earlier kernel, and then the operator's arguments.

    torch leaves out the arguments at the end that have their default values.
    """

    def __init__(self, undo: ExitStack) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        undo.callback(_torch.destroy_library, self._library)

    def below_autograd(self, name: str, replacement: Kernel) -> None:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        key = torch.DispatchKey.BackendSelect  # the last before the device's own kernel

        def earlier(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return operator.redispatch(keys.remove(key), *args, **kwargs)

        self._register(name, key.name, earlier, replacement)

    def above_autograd(self, name: str, replacement: Kernel) -> None:
        """The backward pass then sees the arguments that the replacement has passed on."""
        for key in "AutogradCPU", "AutogradCUDA":
            earlier = torch.library.get_kernel(f"aten::{name}", key).call_boxed
            self._register(name, key, earlier, replacement)

    def casts(self, replacement: Kernel) -> None:
        """As `above_autograd`, but a cast with no gradient releases the GIL, since it may wait."""
        operator = getattr(torch.ops.aten, _torch.CAST).default

        def earlier(key: Any, kernel: Any, keys: Any, tensor: Any, **kwargs: Any) -> Any:
            if tensor.requires_grad and torch.is_grad_enabled():
                return kernel.call_boxed(keys, tensor, **kwargs)
            return operator.redispatch(keys.remove(key), tensor, **kwargs)

        for key in torch.DispatchKey.AutogradCPU, torch.DispatchKey.AutogradCUDA:
            kernel = torch.library.get_kernel(operator, key)
            self._register(_torch.CAST, key.name, partial(earlier, key, kernel), replacement)

    def _register(self, name: str, key: str, earlier: Kernel, replacement: Kernel) -> None:
        @no_compile
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement(partial(earlier, keys), *args, **kwargs)

        self._library.impl(name, kernel, key, with_keyset=True, allow_override=True)
