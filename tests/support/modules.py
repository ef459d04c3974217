"""Replaces entries of sys.modules for a while."""

import contextlib
import sys

import pytest


@contextlib.contextmanager
def replacing_modules(modules):
    """mock.patch.dict would also drop all that is imported inside, and later tests would get a
    second copy of such a module's classes.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        yield
