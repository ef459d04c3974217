"""Keeps filler out of what a LightningModule collects over an epoch.

A rank with no sample of a batch runs the step on a repeated one, since the step may communicate.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

from torch import Tensor, nn
from torchmetrics import Metric


@contextmanager
def unrecorded(module: nn.Module, is_filler: bool) -> Iterator[None]:
    """Afterwards, puts the states of the module's metrics back, and shortens its lists again."""
    if not is_filler:
        yield
        return
    metrics = (each for each in module.modules() if isinstance(each, Metric))
    states = [
        (metric, name, state.clone() if isinstance(state, Tensor) else copy(state))
        for metric in metrics
        for name, state in metric.metric_state.items()
    ]
    lists = [(each, len(each)) for each in vars(module).values() if type(each) is list]
    yield
    for metric, name, state in states:
        setattr(metric, name, state)
    for each, length in lists:
        del each[length:]
