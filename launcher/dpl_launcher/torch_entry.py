"""Offers "dpl" as a backend of torch.distributed, and registers it once a program names it.

torch calls `register` at the end of its own import, so in every program. A program that never
names dpl gains two attributes, `Backend.DPL` and `is_dpl_available`, and torch's tables stay as
they are. This module lies outside the package `dpl`, whose import would cost such a program time.
"""

import os
import sys
from functools import partial
from typing import Any


def register() -> None:
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "Backend"):  # some builds of torch have no distributed package
        distributed.Backend.DPL = _RegisterOnFirstUse()
        distributed.is_dpl_available = lambda: True  # is_backend_available("dpl") calls it


class _RegisterOnFirstUse:
    """Stands in for `Backend.DPL`, which torch reads whenever it parses the name "dpl"."""

    def __get__(self, instance: object, backend: Any) -> str:
        backend.DPL = "dpl"
        backend.register_backend("dpl", _create_group, extended_api=True, devices=["cpu", "cuda"])
        if type(getattr(backend, "_plugins", None)) is dict:
            backend._plugins = _Plugins(backend._plugins)
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        handlers["env"] = partial(_meet, handlers["env"])
        return "dpl"


class _Plugins(dict[str, Any]):
    """Hides dpl from `keys()`. Before torch 2.14, any key costs "cpu:gloo" its default backend."""

    def keys(self) -> Any:
        return [name for name in self if name != "DPL"]


def _meet(by_variables: Any, url: str, **options: Any) -> Any:
    """Stands in for torch's handler of env://, which would raise where nothing names a rank."""
    if "RANK" in os.environ or "rank=" in url:  # torch puts the argument `rank` into the URL
        return by_variables(url, **options)
    from dpl.compat.torch_distributed.rendezvous import meet

    return iter([meet()])


def _create_group(*arguments: Any) -> Any:
    from dpl.compat.torch_distributed.create import create

    return create(*arguments)
