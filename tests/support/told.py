"""Checks what dpl tells a script. The ranks' tests run under DPL_STRICT=1 otherwise."""

import contextlib
import os
import re
import warnings
from unittest import mock

import pytest

import dpl


@contextlib.contextmanager
def _warnings_of_job():
    """Collective: yields a list that gets each DplWarning's text and file as the block ends."""
    given = []
    with mock.patch.dict(os.environ, DPL_STRICT="0"), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield given
    own = [(str(w.message), w.filename) for w in seen if w.category is dpl.DplWarning]
    given += [each for theirs in dpl.allgather_object(own) for each in theirs]


@contextlib.contextmanager
def warned_on_some_rank(pattern):
    """Collective: for an error that not every rank can tell. As a warning it lets all go on."""
    with _warnings_of_job() as given:
        yield
    assert any(re.search(pattern, text) for text, _ in given), given


@contextlib.contextmanager
def warned_once(pattern):
    """Collective: expects one DplWarning in the whole job, given at a line of the tests."""
    with _warnings_of_job() as given:
        yield
    assert len(given) == 1, given
    assert re.search(pattern, given[0][0]) and "tests" in given[0][1], given


@contextlib.contextmanager
def refused(pattern):
    """Expects a DplError under default settings, where a mere warning would not raise."""
    with mock.patch.dict(os.environ, DPL_STRICT=""), pytest.raises(dpl.DplError, match=pattern):
        yield
