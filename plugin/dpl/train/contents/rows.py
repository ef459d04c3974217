"""Counts a collated batch's samples, where its rows are samples."""

import copy
from collections.abc import Callable
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from dpl.train.contents.walk import ARRAYS, leaves

Collate = Callable[[list[Any]], Any]


def rows_of(batch: Any) -> int | None:
    """Returns the length of dim 0, if all arrays of the batch agree on it. None has no rows."""
    if batch is None or (isinstance(batch, list | tuple | dict) and not batch):
        return 0
    lengths = {_length(leaf) for _, leaf in leaves(batch, whole=PackedSequence)} - {None}
    return lengths.pop() if len(lengths) == 1 else None


def _length(leaf: Any) -> int | None:
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    if getattr(leaf, "is_nested", False) is True:
        return int(leaf.size(0))
    return leaf.shape[0] if isinstance(leaf, ARRAYS) and leaf.ndim else None


def trial_rows(collate: Collate, samples: list[Any]) -> int | None:
    """Collates copies of the samples, and returns the rows."""
    try:
        return rows_of(collate([copy.deepcopy(sample) for sample in samples]))
    except Exception:  # as many do once they have left out every sample
        return 0


def stacks_samples(collate: Collate, samples: list[Any]) -> bool | None:
    """Finds out whether `collate` gives a row for each sample that it keeps, by trying it.

    Packed tokens and time-first layouts have other numbers of rows. None: it keeps none of these.
    """
    for sample in samples:
        if all(rows := [trial_rows(collate, [sample] * copies) for copies in (2, 4)]):
            return rows == [2, 4]
    return None
