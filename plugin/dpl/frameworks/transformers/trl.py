"""Combines the metrics that TRL's trainers keep beside the loss.

They gather from all ranks inside `compute_loss`, which dpl runs a different number of times on each
rank, and on filler too. So each call sees only its own values, and the ranks combine them later.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import dpl

_RUNNING_TOTAL = "num_tokens"


def classes_of_trl(cls: type) -> list[str]:
    """Names the trainers of TRL that this class is, or derives from."""
    names = (each.__name__ for each in cls.__mro__ if each.__module__.startswith("trl."))
    return [name for name in names if name.endswith("Trainer") and "BaseTrainer" not in name]


class _Record(NamedTuple):
    weight: float
    values: dict[str, list[float]]
    tokens: int


def _weight_of(microbatch: Any) -> int:
    """SFT's metrics are means over the predicted tokens. DPO has no labels, and goes by pairs."""
    if microbatch is None:
        return 1
    if "labels" not in microbatch:
        return len(microbatch["input_ids"])
    return int(microbatch["labels"][..., 1:].ne(-100).sum())


class TrlMetrics:
    """Holds the metrics of one step or evaluation. It does nothing for other trainers."""

    def __init__(self, trainer: Any, mode: str) -> None:
        self._trainer = trainer if classes_of_trl(type(trainer)) else None
        self._mode = mode
        self._records: list[_Record] = []

    @contextmanager
    def recording(self, microbatch: Any, is_filler: bool) -> Iterator[None]:
        """Keeps what one call adds. An evaluation's batches need no weight, and give None."""
        if (trainer := self._trainer) is None:
            yield
            return
        kept, tokens = trainer._metrics[self._mode], trainer._total_train_tokens
        values: dict[str, list[float]] = defaultdict(list)
        trainer._metrics[self._mode] = values
        try:
            with trainer.accelerator.gathering(lambda own: own):
                yield
            if not is_filler:
                added = trainer._total_train_tokens - tokens
                self._records.append(_Record(_weight_of(microbatch), dict(values), added))
        finally:
            trainer._metrics[self._mode], trainer._total_train_tokens = kept, tokens

    def clear(self) -> None:
        self._records.clear()

    def combine(self, as_one_batch: bool) -> None:
        """Collective: gives every rank the entries that one process would have."""
        if (trainer := self._trainer) is None:
            return
        records: list[_Record] = list(chain(*dpl.allgather_object(self._records)))
        trainer._total_train_tokens += sum(record.tokens for record in records)
        kept = trainer._metrics[self._mode]
        for name in dict.fromkeys(name for record in records for name in record.values):
            pairs = [(r.weight, value) for r in records for value in r.values.get(name, ())]
            if name == _RUNNING_TOTAL:
                kept[name] = [trainer._total_train_tokens]
            elif not as_one_batch:
                kept[name] += [value for _, value in pairs]
            elif total := sum(weight for weight, _ in pairs):
                kept[name].append(sum(weight * value for weight, value in pairs if weight) / total)
