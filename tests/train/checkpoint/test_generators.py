"""The generators' states survive the file, in few enough values for a large job."""

import io
import random

import numpy as np
import pytest
import torch

from dpl.train.checkpoint import generators, nested
from support.ranks import on_ranks


def draw():
    return torch.randn(()).item(), random.gauss(0, 1), np.random.randn()  # these draw in pairs


@on_ranks("3-shm")
@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64, np.random.Philox])
def test_the_draws_go_on_where_they_were(kind):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(1))
    try:
        draw()
        torch.save(generators.capture(), file := io.BytesIO())
        expected = draw(), draw()
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        generators.restore(saved)
        assert (draw(), draw()) == expected
    finally:
        np.random.set_bit_generator(usual)
    assert len(list(nested.leaves(saved))) < 30
