"""Measures a Trainer's samples, and says what fits into the memory of one per-device batch."""

import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

import dpl
from dpl.frameworks import loaders
from dpl.train.random_states import with_private_randomness

_PROBES = 64  # if so many samples have one length, the rest are not read
_ROWS_AT_ONCE = 10_000


def limits_for(
    source: data.DataLoader[Any], per_device: int, lengths: bool | Sequence[int]
) -> dict[str, Any]:
    """Collective: returns the arguments of a MicrobatchLoader that say how to cut a batch."""
    by_samples = {"microbatch_size": per_device}
    if lengths is False:
        return by_samples
    if loaders.is_stream(source):
        return by_samples | {"lengths": _length_of if lengths is True else lengths}
    if not isinstance(source.dataset, Sized):
        return by_samples
    # Reading a sample may draw random numbers, which the stock class would not have drawn.
    return by_samples | next(with_private_randomness(_by_length(source, per_device, lengths), 0))


def _by_length(
    source: data.DataLoader[Any], per_device: int, lengths: bool | Sequence[int]
) -> Iterator[dict[str, Any]]:
    dataset: Any = source.dataset
    table = _measured(dataset) if lengths is True else np.asarray(lengths)
    if table is None:
        yield {}
    elif table.shape != (len(dataset),):
        raise ValueError(f"lengths must have one number for each of the {len(dataset)} samples")
    else:
        # A collator may pad to a fixed length, or add an image to each sample. So more samples go
        # into a microbatch only as far as the shortest one collates smaller than the longest.
        ends = int(table.argmin()), int(table.argmax())
        sizes = [_elements(source.collate_fn([dataset[index]])) for index in ends]
        least, most = dpl.broadcast_object(sizes)
        samples, tokens = per_device * most // max(least, 1), per_device * int(table.max())
        cuts = {"lengths": table, "max_tokens": tokens, "microbatch_size": samples}
        yield cuts if least < most else {}


def _measured(dataset: Any) -> np.ndarray | None:
    """Each rank reads a part of the samples. Returns None where they seem to have one length."""
    count, rank, ranks = len(dataset), dpl.rank(), dpl.size()
    probes = np.unique(np.linspace(0, count - 1, min(count, _PROBES), dtype=int)).tolist()
    found = dpl.allgather_object({_length_of(dataset[index]) for index in probes[rank::ranks]})
    if len(set().union(*found)) < 2:
        return None
    own = range(count * rank // ranks, count * (rank + 1) // ranks)
    return np.concatenate(dpl.allgather_object(_lengths_in(dataset, own)))


def _lengths_in(dataset: Any, rows: range) -> np.ndarray:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names:
        column = dataset.select_columns("input_ids").select(rows).with_format("arrow")
        chunks = (c for table in column.iter(_ROWS_AT_ONCE) for c in table["input_ids"].chunks)
        return np.concatenate([np.zeros(0, int), *(c.value_lengths() for c in chunks)])
    return np.array([_length_of(dataset[index]) for index in rows], dtype=int)


def _length_of(sample: Any) -> int:
    if isinstance(sample, Mapping) and "input_ids" in sample:
        return len(sample["input_ids"])
    if isinstance(sample, Mapping) and "chosen_ids" in sample:  # one of TRL's pairs
        answer = max(len(sample["chosen_ids"]), len(sample.get("rejected_ids", ())))
        return len(sample.get("prompt_ids", ())) + answer
    return 1


def _elements(batch: Any) -> int:
    if isinstance(batch, Mapping):
        return sum(map(_elements, batch.values()))
    return batch.numel() if isinstance(batch, Tensor) else 0
