"""What may be a weight. test_habits.py checks what weights do."""

import math

import pytest

import dpl
from support.ranks import on_ranks


@on_ranks("2-shm")
def test_a_weight_is_finite_and_not_negative():
    for weight in -1, math.inf, math.nan:
        with pytest.raises(ValueError, match="a weight must be a finite number"):
            dpl.set_weight(weight)
    assert dpl.set_weight(3 * dpl.rank()) == 3
