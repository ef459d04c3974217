"""Follows Lightning's loops, to know which loader and which share are in use."""

from typing import Any

from lightning.pytorch import Callback

import dpl
from dpl.frameworks.lightning.shares import LoaderShares

_KEY = "dpl"  # in a checkpoint. The stock strategies pass over it.


class Loops(Callback):
    """It is the first callback, so the script's hooks for an epoch's end run outside the loop."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, trainer: Any) -> None:
        self._trainer = trainer
        self._begun: dict[bool, list[LoaderShares]] = {True: [], False: []}  # by `trains`
        self._in_use: LoaderShares | None = None
        self._saved: list[Any] = []  # the orders of the training loaders, from a checkpoint
        self._trained: list[LoaderShares] = []  # those of the epoch under way, or of the last
        # This rank's, in the batch under way, or else in the last epoch. None if dpl cannot tell.
        self.samples: int | None = None
        self.is_in_batch = False

    @property
    def is_filler(self) -> bool:
        return self.is_in_batch and self.samples == 0

    def shares_of(self, loader: Any, divides: bool) -> Any:
        if not (divides or LoaderShares.can_follow(loader)):
            return loader
        trains = self._trainer.state.fn == "fit" and not self._is_evaluating()
        return LoaderShares(loader, self._trainer, trains, divides, self._on_begin)

    def _is_evaluating(self) -> bool:
        return bool(self._trainer.evaluating or self._trainer.sanity_checking)

    def _on_begin(self, shares: LoaderShares) -> Any:
        """Returns what a checkpoint has saved of that loader's order, if it has yet to be used."""
        if shares not in (begun := self._begun[shares.trains]):
            begun.append(shares)
        if shares.trains:
            self._trained = begun
        return self._saved.pop(0) if shares.trains and self._saved else None

    def begin_batch(self) -> None:
        """Lightning trains on a batch of each loader at once, and evaluates them one by one."""
        trains = self._trainer is not None and self._trainer.training
        waiting = [each for each in self._begun[trains] if each.waiting]
        samples = [each.waiting.popleft() for each in (waiting if trains else waiting[:1])]
        if samples:  # or else the script has moved something of its own to the device
            self._in_use, self.samples, self.is_in_batch = waiting[0], samples[0], True

    def gather(self, value: Any) -> Any:
        if self._in_use is None or value is None or dpl.size() == 1:
            return value
        return self._in_use.loader.gather(value)

    def _end(self, trains: bool) -> None:
        """Lightning stops at a loader's length, which leaves its iteration open."""
        begun, self._begun[trains] = self._begun[trains], []
        for each in begun:
            each.close()
        self._in_use, self.is_in_batch = None, False
        self.samples = begun[0].samples_read if begun else None

    def close(self) -> None:
        self._end(trains=False)
        self._end(trains=True)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._end(trains=True)

    def on_validation_epoch_end(self, *_: Any) -> None:
        self._end(trains=False)

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"orders": [each.order() for each in self._trained]}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = list(checkpoint.get(_KEY, {}).get("orders", ()))
