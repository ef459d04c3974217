"""Changes another library's object for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(thing: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes, or hides methods, on this instance alone."""
    held = vars(thing)
    before = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            held.pop(name, None)
        held.update(before)
