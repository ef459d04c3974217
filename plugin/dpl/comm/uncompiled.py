"""Keeps torch.compile out of dpl's code, which works on raw addresses and waits for other ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """As `torch.compiler.disable`, but it neither imports the compiler nor slows each call."""
    set_code_exec_strategy(
        function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    )
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function
