"""Brings out races on the mocks, whose streams would otherwise keep up with the host."""

import functools

from support import cuda_mock
from support.ranks import ON_MOCKS

# In microseconds. A step gives the default stream far more pieces of work than the others.
LAGS = {"CUDA_MOCK_LAG_DEFAULT": 300, "CUDA_MOCK_LAG_OTHERS": 2000}


def with_late_streams(test):
    """On the mocks, the body runs twice: with the default stream late, and with the others late."""
    if not ON_MOCKS:
        return test

    @functools.wraps(test)
    def twice(**arguments):
        for variable, microseconds in LAGS.items():
            with cuda_mock.setting(variable, microseconds):
                test(**arguments)

    return twice
