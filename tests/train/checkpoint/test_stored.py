"""The parts of a stored tensor are those that torch's own indexing gives."""

from itertools import combinations

import pytest
import torch

from dpl.train.checkpoint import stored

MEMORY = torch.arange(200, dtype=torch.int32)
VIEWS = {
    "contiguous": MEMORY[:24].view(2, 3, 4),
    "permuted": MEMORY[5:29].view(2, 3, 4).permute(2, 0, 1),
    "with gaps": MEMORY.view(10, 20)[1:7:2, None, 3::5],
    "expanded": MEMORY[:6].expand(3, 6),
}


def described(view):
    return stored.StoredTensor.of(view, 4 * view.storage_offset())


def values(part):
    return MEMORY.as_strided(part.shape, part.strides, part.offset // 4)


@pytest.mark.parametrize("kind", VIEWS)
def test_boxes_hold_any_range_in_order(kind):
    view = VIEWS[kind]
    for begin, end in combinations(range(view.numel() + 1), 2):
        boxes = stored.boxes(described(view), begin, end)
        joined = torch.cat([values(box).flatten() for box in boxes])
        assert torch.equal(joined, view.flatten()[begin:end])


@pytest.mark.parametrize("kind", VIEWS)
def test_pieces_are_small_and_make_up_the_whole(kind):
    for limit in 4, 20, 1000:
        target = torch.full(VIEWS[kind].shape, -1, dtype=torch.int32)
        for piece, part in stored.pieces(described(VIEWS[kind]), target, limit):
            assert max(piece.nbytes, piece.extent().nbytes) <= limit
            part.copy_(values(piece))
        assert torch.equal(target, VIEWS[kind])
