"""Finds loops that run a model on a loader's shares, train nothing, and combine no results.

Each rank then has a result for its share alone, such as an accuracy of 50% for a perfect model.
audit.py tells the script, once the ranks meet.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from torch import nn

from dpl import _torch
from dpl.comm import world
from dpl.comm.no_compile import no_compile
from dpl.train.loader.iteration import Batch, Iteration
from dpl.train.records.history import CallHistory


class Readings(NamedTuple):
    """A rank's loops that trained nothing, since the ranks last compared theirs."""

    evaluations: int = 0  # that ran a model or had no gradients, and in which dpl had no part
    loops: int = 0  # also those that only looked at the batches
    site: str = ""  # of the last evaluation
    uncombined: str = ""  # the site of one whose results were not combined


class Evaluations:
    """Judges one group's loops."""

    def __init__(self) -> None:
        self.means = 0  # updates of a dpl.Mean, which the script may compute much later
        self._engine = world.engine()
        self._at_start: dict[Iteration, int] = {}  # `_combinations`, for loops with no pass so far
        self._ended: dict[Iteration, int] = {}
        self._stop_watching: Callable[[], None] | None = None
        self.readings = Readings()

    def fetched(self, batch: Batch) -> None:
        iteration = batch.iteration
        if iteration.yielded == 1:
            self._at_start[iteration] = self._combinations()
        if iteration not in self._at_start or iteration.ran_model or self._stop_watching:
            return
        # The first batch of a training loop must not pay for the hook.
        if iteration.yielded > 1 or batch.is_last or not batch.for_training:
            self._stop_watching = _torch.watch_module_calls(self._module_called)

    @no_compile
    def _module_called(self, module: nn.Module) -> None:
        if next(module.parameters(), None) is None:  # such as a transform
            return
        # Batch norm in training mode is renewing its statistics, as after weight averaging.
        trains = any(isinstance(m, _torch.BatchNorm) and m.training for m in module.modules())
        for iteration in list(self._at_start):
            if iteration.thread is threading.current_thread():
                iteration.ran_model = True
                if trains:
                    del self._at_start[iteration]
        self._unwatch()

    def _unwatch(self) -> None:
        if (stop := self._stop_watching) and all(each.ran_model for each in list(self._at_start)):
            self._stop_watching = None
            stop()

    def has_run_no_model(self, iteration: Iteration) -> bool:
        """Says whether the loop is known to have only looked at its batches, or stored them."""
        return iteration in self._at_start and not iteration.ran_model

    def ended(self, iteration: Iteration) -> None:
        count = self._at_start.pop(iteration, None)
        self._unwatch()
        last, owner = iteration.latest, iteration.owner
        is_peek = iteration.yielded == 1 and not iteration.exhausted
        if last is None or is_peek or owner.is_local:
            return
        evaluates = iteration.ran_model or not last.for_training
        if iteration.used is None and owner.split and (iteration.exhausted or evaluates):
            evaluations, loops, site, uncombined = self.readings
            site = iteration.site if evaluates else site
            self.readings = Readings(evaluations + evaluates, loops + 1, site, uncombined)
        # dpl does not see the collectives of torch's own backends.
        is_visible = not (dist.is_available() and dist.is_initialized())
        if count is not None and iteration.ran_model and iteration.member[1] > 1 and is_visible:
            self._ended[iteration] = count

    def trained(self, batch: Batch | None) -> None:
        """A pass begins, so whatever was to be combined has been."""
        if not (self._at_start or self._ended):
            return
        self._at_start.clear()
        self._unwatch()
        for iteration in list(self._ended):
            # The pass may be on this loop's results, as where one loss adds up all batches.
            has_graph = batch is None and iteration.newest[-1].for_training
            if has_graph or (batch is not None and batch.iteration is iteration):
                del self._ended[iteration]
        self.judge()

    def judge(self) -> None:
        for iteration, count in self._ended.items():
            if count == self._combinations():
                self.readings = self.readings._replace(uncombined=iteration.site)
        self._ended.clear()

    def _combinations(self) -> int:
        """Counts the calls that may have brought the ranks' results together."""
        count = self.means
        for scheduler in list(self._engine.schedulers.values()):
            history = scheduler.rounds.history
            # A group that never trains is there for the script's own calls, as a pair is for send.
            if isinstance(history, CallHistory):
                count += history.combinations
            else:
                count += scheduler.rounds.entered
        return count
