"""Describes a map-style dataset in a few numbers, and tells whether the ranks' descriptions fit.

A few samples are read twice, under the same seeds on all ranks. Augmentation by the global
generators is then equal everywhere. Augmentation by any other shows as a difference between the two
readings, and that field is left out.
"""

from collections.abc import Callable, Iterator, Sequence, Sized
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data

from dpl.train.contents.checksum import checksum
from dpl.train.contents.walk import leaves
from dpl.train.loader.shares import checksum_of_indices
from dpl.train.random_states import with_private_randomness

PROBES = 6
_MOST_INDICES = 4096


class Field(NamedTuple):
    path: str
    checksums: tuple[int, ...] | None  # one for each sample; None if they are random
    discrete: bool  # as labels and tokens are


class Fingerprint(NamedTuple):
    length: int | None
    subsets: int  # a checksum of the indices that `Subset`s choose
    probed: int  # a checksum of the indices of the samples that were read
    fields: tuple[Field, ...]


def spread_over(length: int) -> list[int]:
    """Chooses the samples to read. Not at a fixed stride, which labels may have too."""
    return sorted({int(length * (0.618034 * n % 1)) for n in range(PROBES)})


def take(dataset: Any, indices: list[Any], read: Callable[[list[Any]], Any]) -> Fingerprint:
    def reading() -> dict[str, tuple[list[int], bool]]:
        fields: dict[str, tuple[list[int], bool]] = {}
        samples = next(with_private_randomness(map(read, [indices]), 0))
        for sample in samples if isinstance(samples, list) else [samples]:
            for path, leaf in leaves(sample):
                if not isinstance(leaf, str):  # it may name a host's own folder
                    name = "".join(f"[{key!r}]" for key in path)
                    fields.setdefault(name, ([], _is_discrete(leaf)))[0].append(checksum(leaf))
        if all(isinstance(sample, str) for sample in samples):
            fields[""] = list(map(checksum, samples)), True
        return fields

    first, second = reading(), reading()
    return Fingerprint(
        len(dataset) if isinstance(dataset, Sized) else None,
        checksum(list(_chosen_indices(dataset))),
        checksum_of_indices(indices),
        tuple(
            Field(path, tuple(found[0]) if second.get(path) == found else None, found[1])
            for path, found in first.items()
        ),
    )


def _is_discrete(leaf: Any) -> bool:
    if isinstance(leaf, Tensor | np.ndarray):  # images are augmented as bytes too
        return "int" in str(leaf.dtype) and leaf.ndim == 0
    return isinstance(leaf, Integral)


def _chosen_indices(dataset: Any) -> Iterator[int]:
    if isinstance(dataset, data.Subset):
        indices = dataset.indices
        stride = 1 + len(indices) // _MOST_INDICES
        yield checksum_of_indices([indices[at] for at in range(0, len(indices), stride)])
    for part in wrapped_by(dataset):
        yield from _chosen_indices(part)


def wrapped_by(dataset: Any) -> list[Any]:
    """Lists the datasets directly inside one of torch's."""
    if isinstance(dataset, data.Subset):
        return [dataset.dataset]
    if isinstance(dataset, data.ConcatDataset | data.ChainDataset):
        return list(dataset.datasets) if isinstance(dataset.datasets, Sequence) else []
    return []


def differing_field(fingerprints: Sequence[Fingerprint]) -> str | None:
    """Names a field of the samples that differs between ranks, and not by augmentation."""
    if len({each.probed for each in fingerprints}) > 1:
        return None
    by_path = [{field.path: field for field in each.fields} for each in fingerprints]
    differing, confirmed = [], False
    for path, field in by_path[0].items():
        found = [fields[path].checksums if path in fields else None for fields in by_path]
        if None in found or field.checksums is None:
            continue
        unequal = sum(len(set(values)) > 1 for values in zip(*found, strict=False))
        varies = len(set(field.checksums)) > 1  # unlike a tag, such as the rank's number
        # A rare augmentation may have hit one sample in both readings.
        if unequal > min(1, len(field.checksums) - 1):
            differing.append(field._replace(discrete=field.discrete and varies))
        confirmed |= varies and not unequal
    # Where another field shows the samples to be the same, noise may be seeded by rank and index.
    return next((field.path for field in differing if field.discrete or not confirmed), None)
