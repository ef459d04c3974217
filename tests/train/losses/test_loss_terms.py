"""Reading a loss's head ends, however many terms the script has put together."""

import pytest
import torch
from torch.nn import functional as F

from dpl.train.losses.loss_terms import read_head


@pytest.mark.slow
def test_a_long_vector_of_terms_is_read_node_by_node():
    weight = torch.ones(2, requires_grad=True)
    for length, is_all_read in (100, True), (3000, False):
        terms = torch.zeros(length)
        for place in range(length):
            terms[place] += F.mse_loss(2 * weight, torch.zeros(2))
        head = read_head(terms.mean())
        assert (len(head.means) == length, not head.others) == (is_all_read, is_all_read)
        assert head.divisors == {length}


def test_a_scripts_function_is_not_taken_for_torchs_operation_of_that_name():
    class Neg(torch.autograd.Function):
        forward = staticmethod(lambda _, loss: loss.sqrt())

    values = torch.ones(3, requires_grad=True)
    loss = F.mse_loss(values, torch.zeros(3))
    assert len(read_head(-loss).means) == 1
    assert not read_head(Neg.apply(loss)).means
