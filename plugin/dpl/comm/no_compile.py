"""Keeps torch.compile out of dpl's code, which works on raw addresses and waits for other ranks."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any, TypeVar, cast

from dpl import _torch

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def no_compile(function: Function) -> Function:
    return cast(Function, _torch.disable_compiler(function))


def no_compile_methods(cls: Class) -> Class:
    """For a class whose methods torch itself calls, from inside a compiled model."""
    for name, member in list(vars(cls).items()):
        if isfunction(member):
            setattr(cls, name, no_compile(member))
    return cls
