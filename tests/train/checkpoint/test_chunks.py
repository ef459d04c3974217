"""A flat run of a tensor's memory, as boxes."""

import itertools

import pytest
import torch

from dpl.train.checkpoint import chunks


@pytest.mark.parametrize(
    "like",
    [
        torch.empty(()),
        torch.empty(5),
        torch.empty(3, 4).T,
        torch.empty(2, 1, 3),
        torch.empty(2, 3, 2, 2, memory_format=torch.channels_last),
    ],
    ids=lambda like: str(like.stride()),
)
def test_the_boxes_of_any_run_hold_its_elements_and_no_others(like):
    memory = torch.arange(1.0, like.numel() + 1)
    whole = memory.as_strided(like.shape, like.stride())
    for begin, end in itertools.combinations(range(like.numel() + 1), 2):
        found, covered = chunks.of_range(like, begin, memory[begin:end]), torch.zeros(like.shape)
        for offsets, values in found:
            box = tuple(slice(a, a + n) for a, n in zip(offsets, values.shape, strict=True))
            covered[box] += values
            assert values.untyped_storage().data_ptr() == memory.data_ptr()
        assert torch.equal(covered, whole * (whole > begin) * (whole <= end))
        assert len(found) <= max(1, 2 * like.ndim - 1)
