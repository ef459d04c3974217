"""Makes "dpl" a backend of torch.distributed. torch calls `register` at the end of its own import.

So this runs in every program that uses torch. It lives outside the package `dpl`, whose import
would cost those programs time and could fail them, and loads that only for a process group.
"""

import sys
from typing import Any

NAME = "dpl"


class _Plugins(dict[str, Any]):
    """Once torch sees any plugin listed, a group such as "cpu:gloo" gets no default backend."""

    def keys(self) -> Any:
        return [name for name in self if name != NAME.upper()]


def _create_group(*arguments: Any) -> Any:
    from dpl.compat.torch_distributed.group import create

    return create(*arguments)


def register() -> None:
    # Some builds of torch have no distributed package.
    backend = getattr(sys.modules.get("torch.distributed"), "Backend", None)
    if backend is not None:
        backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
        if type(getattr(backend, "_plugins", None)) is dict:
            backend._plugins = _Plugins(backend._plugins)
