"""Batch norm's arithmetic, in plain operations that autograd and the compiler can follow.

The ranks pool their moments through a *table*, which has a row for each rank: its mean of each
channel, its variances, and its count. A rank fills its own row, and the ranks add their tables up.
Adding up raw sums of squares instead would lose the variance beside a large mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """The whole batch's number of values in a channel, and each channel's mean and variance."""

    number: Tensor
    mean: Tensor
    variance: Tensor


def along_channels(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


def count_of(input: Tensor) -> int:
    return input.numel() // input.shape[1]


def mean_and_variance(input: Tensor) -> tuple[Tensor, Tensor]:
    """Both are 0 for an empty input. On the CPU this is faster than torch's own kernels."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    others, count = [0, *range(2, input.dim())], max(count_of(input), 1)
    mean = values.sum(others) / count
    centered = values - along_channels(mean, input)
    squares = centered.square() if centered.requires_grad else centered.square_()
    return mean, squares.sum(others) / count


def own_table(mean: Tensor, spread: Tensor, count: int, rank: int, ranks: int) -> Tensor:
    row = torch.cat((mean, spread, mean.new_full((1,), count)))
    return torch.constant_pad_nd(row[None], (0, 0, rank, ranks - rank - 1))


def columns(table: Tensor) -> list[Tensor]:
    channels = table.shape[1] // 2
    return list(table.split_with_sizes((channels, channels, 1), 1))


def pool(means: Tensor, variances: Tensor, counts: Tensor) -> Moments:
    number = counts.sum()
    shares = counts / number.clamp(min=1)
    mean = (shares * means).sum(0)
    return Moments(number, mean, (shares * (variances + (means - mean).square())).sum(0))


def track(moments: Moments, running_mean: Tensor, running_var: Tensor, momentum: float) -> None:
    """Updates the running statistics, unless no rank had a sample."""
    number, mean, variance = moments
    rate = number.clamp(max=1) * momentum
    unbiased = variance * (number / (number - 1).clamp(min=1))
    for running, new in (running_mean, mean), (running_var, unbiased):
        if running.dtype == new.dtype:
            running.lerp_(new, rate)
        else:
            running.copy_(running.to(new.dtype).lerp_(new, rate))


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    table_of_all: Callable[[Tensor, Tensor, int], Tensor],
) -> tuple[Tensor, Moments]:
    """The whole layer. `table_of_all` takes this rank's mean, variance and count."""
    moments = pool(*columns(table_of_all(*mean_and_variance(input), count_of(input))))
    slope = (moments.variance + eps).rsqrt()
    slope = slope if weight is None else slope * weight
    output = (input - along_channels(moments.mean, input)) * along_channels(slope, input)
    output = output if bias is None else output + along_channels(bias, input)
    return output.to(input.dtype), moments
