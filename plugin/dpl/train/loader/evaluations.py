"""Finds loops that run a model on a loader's shares, train nothing, and combine no results.

Each rank then has a result for its share alone, such as an accuracy of 50% for a perfect model.
audit.py tells the script, once the ranks meet.
"""

import threading
from collections.abc import Callable

import torch.distributed as dist
from torch import nn

from dpl import _torch
from dpl.comm import world
from dpl.comm.no_compile import no_compile
from dpl.train.loader.iteration import Batch, Iteration
from dpl.train.records.history import CallHistory


class Evaluations:
    """Judges one group's loops."""

    def __init__(self) -> None:
        self.means = 0  # updates of a dpl.Mean, which the script may compute much later
        self._engine = world.engine()
        self._at_start: dict[Iteration, int] = {}  # `_combinations`, for loops with no pass so far
        self._ended: dict[Iteration, int] = {}
        self._stop_watching: Callable[[], None] | None = None
        self._uncombined = ""

    def fetched(self, batch: Batch) -> None:
        iteration = batch.iteration
        if iteration.yielded == 1:
            self._at_start[iteration] = self._combinations()
        if iteration not in self._at_start or iteration.ran_model or self._stop_watching:
            return
        # The first batch of a training loop must not pay for the hook.
        if iteration.yielded > 1 or iteration.has_one_batch or not batch.for_training:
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
        is_peek = iteration.yielded == 1 and not iteration.exhausted
        # dpl does not see the collectives of torch's own backends.
        is_visible = not (dist.is_available() and dist.is_initialized())
        is_shared = iteration.member[1] > 1 and not iteration.owner.is_local
        if count is not None and iteration.ran_model and is_shared and is_visible and not is_peek:
            self._ended[iteration] = count

    def trained(self, batch: Batch | None) -> None:
        """A pass begins, so whatever was to be combined has been."""
        if self._at_start:
            self._at_start.clear()
            self._unwatch()
        if self._ended:
            for iteration in list(self._ended):
                # The pass may be on this loop's results, as where one loss adds up all batches.
                has_graph = batch is None and iteration.newest[-1].for_training
                if has_graph or (batch is not None and batch.iteration is iteration):
                    del self._ended[iteration]
            self.judge()

    def judge(self) -> None:
        now = self._combinations() if self._ended else None
        for iteration, count in self._ended.items():
            if count == now:
                self._uncombined = iteration.site
        self._ended.clear()

    def take_uncombined(self) -> str:
        """Returns the line of such a loop, or "" if there has been none since the last call."""
        site, self._uncombined = self._uncombined, ""
        return site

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
