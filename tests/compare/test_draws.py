from contextlib import ExitStack

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F

from dpl.compare import draws
from dpl.compare.operators import Overrides

DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(3, 100, x.shape),
    "random_": lambda x: x.clone().random_(100),
    "normal": lambda x: torch.normal(x, x) + torch.normal(x, 2.0) + torch.normal(1.0, x),
    "bernoulli": lambda x: torch.bernoulli(x) + x.clone().bernoulli_(0.5),
    "exponential_": lambda x: x.clone().exponential_() + x.clone().geometric_(0.2),
    "log_normal_": lambda x: x.clone().log_normal_() + x.clone().cauchy_(),
    "multinomial": lambda x: torch.multinomial(x, 1) + torch.multinomial(x, 3),
    "with replacement": lambda x: torch.multinomial(x, 9, True),
    "randperm": lambda x: x[torch.randperm(len(x))],
    "poisson": lambda x: torch.poisson(x * 9) + torch.binomial(x * 0 + 9, x),
    "gamma": lambda x: distributions.Gamma(x, 1).rsample() + distributions.Dirichlet(x).rsample(),
    "dropout": lambda x: F.dropout(x) + F.dropout1d(x) + F.alpha_dropout(x, training=True),
    "dropout in place": lambda x: nn.Dropout(inplace=True)(x.clone()),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 2, 4)] * 3, dropout_p=0.5),
}


@pytest.fixture
def samples():
    found = torch.rand(12, 8, generator=torch.Generator().manual_seed(0)) + 1e-3
    return found.clamp(max=1)


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_does_not_depend_on_the_split_while_it_is_fixed(samples, name):
    def split_and_whole():
        torch.manual_seed(0)
        return torch.cat([DRAWS[name](part) for part in samples.split(5)]), DRAWS[name](samples)

    with ExitStack() as undo:
        draws.install(Overrides(undo))
        draws.fix(1)
        torch.testing.assert_close(*split_and_whole())
        assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    assert not torch.equal(*split_and_whole())


def test_draws_are_real_until_they_are_fixed_and_with_a_generator():
    expected = torch.rand(5, generator=torch.Generator().manual_seed(0))
    with ExitStack() as undo:
        draws.install(Overrides(undo))
        torch.manual_seed(0)
        assert torch.equal(torch.rand(5), expected)
        draws.fix(0)
        assert torch.equal(torch.rand(5, generator=torch.Generator().manual_seed(0)), expected)
        assert torch.equal(torch.rand(5), torch.full([5], draws.QUANTILES[0]))
