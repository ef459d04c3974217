"""Adds a plan to dpl.DataLoader's batches, and yields each share as its microbatches."""

import math
from collections.abc import Callable, Iterator, Sequence, Sized
from operator import index
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.utils import data

from dpl.comm import world
from dpl.train.loader.data_loader import DataLoader
from dpl.train.loader.fetch import Collator, Fetched
from dpl.train.loader.iteration import Batch
from dpl.train.loader.position import LoaderPlace
from dpl.train.loader.shares import Cut, Share
from dpl.train.microbatches import plan
from dpl.train.microbatches.passes import Microbatches
from dpl.train.microbatches.planner import Planner, as_lengths, check_fit
from dpl.train.weighting import weights

T_co = TypeVar("T_co", covariant=True)
Lengths = Sequence[int] | np.ndarray | Tensor | Callable[[Any], int]
# In tokens. A GPU needs thousands in a pass before its kernels take longer than launching them.
_PASS_COST_ON_CPU, _PASS_COST_ON_GPU = 100, 2048

_Planner = Planner  # as pickled loaders name it


class MicrobatchLoader(DataLoader[T_co]):
    """A `dpl.DataLoader` that cuts this rank's share of each batch into microbatches.

    Collective in `batch.backward(loss_fn, scaler=None)`, which runs forward and backward on each
    microbatch and returns the whole batch's loss. `p.grad` is then the whole batch's gradient. A
    rank that runs out of memory there begins its share again, in smaller microbatches.

    A batch is also a loop over the microbatches, which is collective if gradients are enabled, and
    does not retry. The ranks may have different numbers of microbatches, or none.

    Args:
        dataset: The whole dataset, the same on all ranks; map-style or iterable.
        batch_size: The samples in a whole batch, over all ranks: one optimizer step.
        microbatch_size: The most samples in a microbatch.
        lengths: The length of each sample, in tokens or frames; for an iterable dataset, a function
            of the sample. Samples of like length then go together, and the ranks get equal costs.
        max_tokens: The most padded tokens in a microbatch: its samples times its longest length.
            It needs `lengths`.
        weight_fn: Takes a collated microbatch, and returns the number of terms that its loss is a
            mean over. By default that is its number of samples.
        pass_cost: What one more microbatch costs, in tokens. By default 100 on CPUs, and 2,048 on
            GPUs; with `balance=True`, as measured.
        **options: Other keywords of `dpl.DataLoader`, such as `shuffle`, `collate_fn` and
            `balance`. `multiple_of` holds for the microbatches too.

    Example:
        loader = dpl.MicrobatchLoader(dataset, 16)
        for batch in loader:
            opt.zero_grad()
            loss = batch.backward(lambda part: loss_fn(model(part[0]), part[1]))
            opt.step()
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int = 1,
        *,
        microbatch_size: int | None = None,
        lengths: Lengths | None = None,
        max_tokens: int | None = None,
        weight_fn: Callable[[Any], float | Tensor] | None = None,
        pass_cost: float | None = None,
        **options: Any,
    ) -> None:
        if batch_size is None:
            raise ValueError("MicrobatchLoader needs a batch_size, as it cannot cut ready batches")
        if not options.get("auto_weight", True):
            raise ValueError("MicrobatchLoader sets the weights; give weight_fn to choose them")
        if max_tokens is not None and lengths is None:
            raise ValueError("max_tokens needs lengths, the length of each sample")
        if pass_cost is not None and not 0 <= pass_cost < math.inf:
            raise ValueError(f"pass_cost must be a finite number, 0 or more, not {pass_cost}")
        super().__init__(dataset, batch_size, weight_fn=weight_fn, **options)
        learns_pass_cost = pass_cost is None and lengths is not None and self._balance
        if pass_cost is None:
            pass_cost = _PASS_COST_ON_CPU if world.device().type == "cpu" else _PASS_COST_ON_GPU
        samples = _limit("microbatch_size", microbatch_size)
        if samples is not None and samples < self._multiple_of:
            raise ValueError(f"microbatch_size={samples} is below multiple_of={self._multiple_of}")
        tokens = _limit("max_tokens", max_tokens)
        limits = plan.Limits(samples, tokens, float(pass_cost), self._multiple_of)
        self._planner = Planner(self._checked(lengths, limits), limits, learns_pass_cost)

    def _checked(self, lengths: Lengths | None, limits: plan.Limits) -> Any:
        if lengths is None or (self._streams and callable(lengths)):
            return lengths
        if self._streams:
            raise TypeError("for an iterable dataset, lengths must be a function of the sample")
        if callable(lengths):
            raise TypeError(
                "lengths must list the length of each sample, since a rank reads only its own"
            )
        table = as_lengths(lengths.cpu().numpy() if isinstance(lengths, Tensor) else lengths)
        if isinstance(self.dataset, Sized) and len(table) != len(self.dataset):
            raise ValueError(
                f"lengths has {len(table)} entries, but the dataset has {len(self.dataset)} samples"
            )
        if self._users_sampler is None:  # which might never draw the long ones
            check_fit(table, limits, range(len(table)))
        return table

    def _cut(self) -> Cut:
        return super()._cut()._replace(deal=self._planner)

    def _shares(
        self, inner: data.DataLoader[Any], start: LoaderPlace, cut: Cut
    ) -> Iterator[Fetched]:
        return map(self._with_part_weights, super()._shares(inner, start, cut))

    def _with_part_weights(self, item: Fetched) -> Fetched:
        if self._weight_fn is None or not item.share.own:
            return item
        parts = zip(item.batch, item.part_weights, strict=True)  # one that is emptied has filler
        counted = (kept and weights.checked(self._weight_fn(part)) for part, kept in parts)
        return item._replace(part_weights=tuple(map(float, counted)))

    def _weigh(self, item: Fetched) -> float:
        return sum(item.part_weights)

    def _present(self, item: Fetched, batch: Batch) -> Microbatches:
        return Microbatches(item, batch, self._group, self._planner, self._collate_again)

    def _collate_again(self, share: Share, samples: Any) -> Fetched:
        collator = Collator(self.collate_fn, ready=False)
        return self._with_part_weights(collator(share, samples, lambda: samples))


def _limit(name: str, value: int | None) -> int | None:
    if value is not None and index(value) < 1:
        raise ValueError(f"{name} must be 1 or more, not {value}")
    return None if value is None else index(value)
