"""Starts a function in a thread."""

import threading
from collections.abc import Callable
from typing import Any


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Returns the running thread. With `silent`, an exception in it is dropped."""
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, not a {type(args).__name__}")

    def call() -> None:
        try:
            target(*args)
        except Exception:
            if not silent:
                raise

    thread = threading.Thread(target=call, name=name, daemon=daemon)
    thread.start()
    return thread
