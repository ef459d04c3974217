"""Makes a script's random draws independent of how its batches are split.

No operator knows which of its elements belong to which sample. So while the script trains, all
elements of a draw get the same quantile of their distribution, and dropout drops nothing. A dataset
does know its sample, so it draws real numbers, from a seed of that sample's index.
"""

import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from statistics import NormalDist
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dpl.compare.operators import Kernel, Overrides
from dpl.train.contents.checksum import checksum
from dpl.train.random_states import private_randomness

T = TypeVar("T")
# One for each step in turn, so that rare events happen in some steps and not in others. The first
# is low, since a loss over the 15% of tokens that are masked needs some to be.
QUANTILES = 0.12, 0.71, 0.38
_RNNS = "lstm", "gru", "rnn_tanh", "rnn_relu"
# The position of the probability among each operator's arguments.
_DROPOUTS = {
    **dict.fromkeys(["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"], 1),
    **dict.fromkeys(["dropout_", "feature_dropout_", "alpha_dropout_", "native_dropout"], 1),
    "scaled_dot_product_attention": 4,
    **{f"{name}.input": 5 for name in _RNNS},
    **{f"{name}.data": 6 for name in _RNNS},
}

_quantile: float | None = None  # None: the draws are real
_of_thread = threading.local()


def install(overrides: Overrides) -> None:
    fix(None)
    for name, position in _DROPOUTS.items():
        overrides.above_autograd(name, partial(_without_dropout, position))
    for name, fixed in _FIXED.items():
        overrides.below_autograd(name, partial(_draw, fixed))


def fix(step: int | None) -> None:
    """Gives torch's draws the quantile of this step. None makes them real again."""
    global _quantile
    _quantile = None if step is None else QUANTILES[step % len(QUANTILES)]


def seed_python_and_numpy(step: int) -> None:
    """Scripts draw one number for a whole batch from these, such as the ratio of mixup."""
    random.seed(step)
    np.random.seed(step)


@contextmanager
def in_this_thread(quantile: float | None) -> Iterator[None]:
    own = vars(_of_thread)
    outer = own.copy()
    own["quantile"] = quantile
    try:
        yield
    finally:
        own.clear()
        own.update(outer)


def read(read_samples: Callable[[list[Any]], Any], indices: list[Any]) -> Any:
    """Reads each sample of a map-style dataset under a seed of its own."""
    with in_this_thread(None):
        parts = [_seeded(read_samples, [index], checksum(index)) for index in indices]
    if all(isinstance(part, list) for part in parts):
        return list(chain.from_iterable(parts))
    return on_share(read_samples, indices)  # this dataset's `__getitems__` makes a whole batch


def on_share(function: Callable[[list[Any]], T], members: list[Any]) -> T:
    """Calls a `collate_fn`. It may run ahead of the steps, so its draws cannot follow them."""
    with in_this_thread(QUANTILES[0]):
        return _seeded(function, members, 0)


def _seeded(function: Callable[[list[Any]], T], members: list[Any], seed: int) -> T:
    with private_randomness(seed):
        return function(members)


def _without_dropout(position: int, earlier: Kernel, *args: Any, **kwargs: Any) -> Any:
    if position < len(args):
        args = *args[:position], 0.0, *args[position + 1 :]
    return earlier(*args, **kwargs)


def _draw(fixed: Kernel, earlier: Kernel, *args: Any, **kwargs: Any) -> Any:
    """The real draw checks the arguments and makes the result, whose values are then replaced."""
    quantile = getattr(_of_thread, "quantile", _quantile)
    given = *args, *kwargs.values()
    device = next(each for each in given if isinstance(each, Tensor)).device
    has_generator = any(isinstance(each, torch.Generator) for each in given)
    if quantile is None or has_generator or device.type == "meta":
        return earlier(*args, **kwargs)
    values = fixed(quantile, *args)
    # The script's generator stays as it is, since each run would advance it by another amount.
    result = earlier(*args, **kwargs | {"generator": torch.Generator(device)})
    return result.copy_(values) if isinstance(values, Tensor) else result.fill_(values)


def _normal(quantile: float, mean: Any, std: Any = 1.0) -> Any:
    return mean + std * NormalDist().inv_cdf(quantile)


def _integer(quantile: float, _: Tensor, low: int, high: int | None) -> int:
    return low if high is None else low + int(quantile * (high - low))


def _multinomial(quantile: float, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    if count > 1 and not replacement:
        return weights.argsort(dim=-1, descending=True, stable=True)[..., :count]
    sums = weights.double().cumsum(-1)
    return (sums < quantile * sums[..., -1:]).sum(-1, keepdim=True)


# Each takes the quantile and the operator's arguments. `rand`, `randn_like`, `randint` and their
# like end in these. A distribution with no simple quantile gives its mean.
_FIXED: dict[str, Kernel] = {
    "uniform_": lambda quantile, _, low=0.0, high=1.0: low + quantile * (high - low),
    "normal_": lambda quantile, _, mean=0.0, std=1.0: _normal(quantile, mean, std),
    "normal.Tensor_float": _normal,
    "normal.float_Tensor": _normal,
    "normal.Tensor_Tensor": _normal,
    "bernoulli_.float": lambda quantile, _, p=0.5: quantile < p,
    "bernoulli_.Tensor": lambda quantile, _, p: quantile < p,
    "random_.from": _integer,
    "random_.to": lambda quantile, tensor, high: _integer(quantile, tensor, 0, high),
    "exponential_": lambda quantile, _, rate=1.0: -math.log1p(-quantile) / rate,
    "log_normal_": lambda quantile, _, mean=1.0, std=2.0: math.exp(_normal(quantile, mean, std)),
    "cauchy_": lambda quantile, _, at=0.0, width=1.0: at - width / math.tan(math.pi * quantile),
    "geometric_": lambda quantile, _, p: math.ceil(math.log1p(-quantile) / math.log1p(-p)),
    "multinomial": _multinomial,
    "randperm.generator_out": lambda _, count: torch.arange(count),
    "poisson": lambda _, rate: rate.round(),
    "binomial": lambda _, count, p: (count * p).round(),
    "_standard_gamma": lambda _, concentration: concentration,
    "_sample_dirichlet": lambda _, alpha: alpha / alpha.sum(-1, keepdim=True),
}
