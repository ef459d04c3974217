import dataclasses
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from dpl.train.contents import walk
from dpl.train.contents.checksum import checksum
from dpl.train.loader import fetch
from dpl.train.loader.shares import Share

SEQUENCES = [torch.ones(length) for length in (2, 3, 1, 2)]


class Slots:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Graph:
    """As in PyTorch Geometric: it can be called, and keeps its fields in a private mapping."""

    def __init__(self, x):
        self._store, self._handle, self.itself = UserDict(x=x), id(self), [lambda: self]

    def __call__(self):
        pass


@pytest.mark.parametrize(
    "holding",
    [
        lambda x: [1, x],
        lambda x: UserDict(a=(x, "b")),
        lambda x: SimpleNamespace(a={"b": x}, c=["d", "e"], model=torch.nn.Linear(1, 1)),
        dataclasses.make_dataclass("Record", ["x"]),
        dataclasses.make_dataclass("Slotted", ["x"], slots=True),
        Slots,
        Graph,
    ],
)
def test_every_use_of_the_walk_sees_inside_any_container(holding):
    x = torch.ones(1)
    assert list(map(id, walk.arrays_in(holding(x)))) == [id(x)]
    assert list(map(id, walk.tensors_in(holding(x)))) == [id(x)]
    assert checksum(holding(x)) == checksum(holding(x.clone())) != checksum(holding(x + 1))


@pytest.mark.filterwarnings("ignore:.*(prototype|beta) stage")
@pytest.mark.parametrize(
    "kind",
    [
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
        lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
        lambda x: pack_sequence([x, x[:1]]),
        torch.Tensor.to_sparse,
    ],
)
def test_the_checksum_reads_any_kind_of_tensor(kind):
    x = torch.ones(2, 2)
    assert checksum(kind(x)) == checksum(kind(x.clone())) != checksum(kind(x + 1))


def test_objects_that_refer_to_each_other_end_the_walk():
    sample = SimpleNamespace(x=torch.ones(1))
    sample.parents = [sample, sample]
    assert walk.arrays_in(sample) and checksum(sample) == checksum(sample)


def shorter_than(length):
    return lambda samples: pad_sequence([s for s in samples if len(s) < length], batch_first=True)


@pytest.mark.parametrize(
    ("samples", "collate", "kept"),
    [
        (SEQUENCES, shorter_than(9), 4),
        (SEQUENCES, shorter_than(3), 3),
        (SEQUENCES, shorter_than(2), 1),  # which raises for the first two alone
        (SEQUENCES, pad_sequence, 4),  # time first
        ([torch.ones(2)] * 3, pad_sequence, 3),
        (SEQUENCES, lambda samples: torch.cat(samples)[None], 4),  # packed
        (SEQUENCES, torch.cat, 4),
        (SEQUENCES, lambda samples: pack_sequence([s for s in samples if len(s) > 1], False), 3),
        ([(torch.ones(2), 0)] * 5, list, 5),  # not stacked
        (SEQUENCES, lambda _: None, 0),
        (["a", None, "b"], lambda samples: "".join(filter(None, samples)), 2),
        (["a", "", "c"], lambda samples: {"ids": torch.ones(sum(map(len, samples)), 9)}, 2),
    ],
)
def test_the_samples_that_collating_has_kept(samples, collate, kept):
    share = Share(len(samples), len(samples), len(samples), 0)
    assert fetch.Collator(collate, ready=False)(share, samples).kept == kept
