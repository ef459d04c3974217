"""The parts of a stored tensor are those that torch's own indexing gives."""

from itertools import combinations, product
from unittest import mock

import pytest
import torch

from dpl.train.checkpoint import regions
from dpl.train.transfer import buffers

MEMORY = torch.arange(200, dtype=torch.int32)
VIEWS = {
    "contiguous": MEMORY[:24].view(2, 3, 4),
    "permuted": MEMORY[5:29].view(2, 3, 4).permute(2, 0, 1),
    "with gaps": MEMORY.view(10, 20)[1:7:2, None, 3::5],
    "expanded": MEMORY[:6].expand(3, 6),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_any_box_is_read_into_any_layout_through_any_buffer(kind, tmp_path):
    view, path = VIEWS[kind], tmp_path / "memory"
    path.write_bytes(MEMORY.numpy().tobytes())
    whole = regions.Region(4 * view.storage_offset(), view.shape, view.stride(), view.dtype)
    ranges = [combinations(range(length + 1), 2) for length in view.shape]
    with path.open("rb", buffering=0) as file:
        for box, limit in product(product(*ranges), (4, 20, 1000)):
            expected = view[tuple(slice(*each) for each in box)]
            region = whole.box([begin for begin, _ in box], expected.shape)
            for target in torch.full_like(expected, -1), torch.full(expected.shape, -1.0):
                with mock.patch.object(buffers, "BUFFER_BYTES", limit):
                    regions.read(file, region, target)
                    pieces = [piece for piece, _ in regions.pieces(region, target)]
                assert all(max(piece.nbytes, piece.span) <= limit for piece in pieces)
                assert target.tolist() == expected.tolist()
