import dataclasses
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from dpl.train.loader import contents, fetch
from dpl.train.loader.shares import Share

SEQUENCES = [torch.ones(length) for length in (2, 3, 1, 2)]


def test_arrays_are_found_in_any_container():
    x = torch.ones(1)
    slotted = dataclasses.make_dataclass("Slotted", ["x"], slots=True)(x)
    spaced = SimpleNamespace(a={"b": x}, c=["d", "e"])
    for batch in x, [1, x], UserDict(a=(x, "b")), spaced, slotted:
        assert [id(each) for each in contents.arrays_in(batch)] == [id(x)]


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
        ([(torch.ones(2), 0)] * 5, list, 5),  # not stacked
        (SEQUENCES, lambda _: None, 0),
        (["a", None, "b"], lambda samples: "".join(filter(None, samples)), 2),
        (["a", "", "c"], lambda samples: {"ids": torch.ones(sum(map(len, samples)), 9)}, 2),
    ],
)
def test_the_samples_that_collating_has_kept(samples, collate, kept):
    share = Share(len(samples), len(samples), len(samples), 0)
    assert fetch.Collator(collate, ready=False)(share, samples, 0).kept == kept
