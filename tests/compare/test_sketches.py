import math

import pytest
import torch

from dpl.compare.sketches import sketch


@pytest.mark.parametrize("size", [0, 1, 251, 502, 600_000])
def test_a_sketch_keeps_a_tensors_length_whatever_its_pattern(size):
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
    last_alone = (torch.arange(size) == size - 1).float()
    for tensor in noise, torch.ones(size), last_alone, noise.to(torch.complex64) * 1j:
        assert math.hypot(*sketch(tensor)) == pytest.approx(float(tensor.norm()), rel=0.15)
