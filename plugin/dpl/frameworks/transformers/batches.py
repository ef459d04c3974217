"""Reads a Trainer's training data through a MicrobatchLoader, in the stock class's order."""

from collections.abc import Generator, Sequence
from typing import Any, cast

from torch.utils import data

import dpl
from dpl.comparing import ranks_represented
from dpl.frameworks import loaders
from dpl.frameworks.transformers.lengths import limits_for


class TrainingBatches:
    """Gives one whole batch for each optimizer step of a call of `train()`."""

    def __init__(
        self,
        source: data.DataLoader[Any],
        args: Any,
        steps_in_epoch: int,
        lengths: bool | Sequence[int],
        given: dict[str, Any],
    ) -> None:
        ranks = dpl.size()
        joined = ranks * args.gradient_accumulation_steps
        per_device = source.batch_size or args.per_device_train_batch_size
        options = loaders.options_of(source)
        if ranks_represented(ranks) == ranks:  # the one process of dpl-run --compare cuts nothing
            options |= limits_for(source, per_device, lengths)
        if loaders.is_stream(source):
            self._items_in_step = per_device * joined  # which is how a loader counts its position
            options |= {"batch_size": per_device * joined, "drop_last": args.dataloader_drop_last}
        else:
            self._items_in_step = 1
            multiple_of = ranks if loaders.drops_last(source) else 1
            sampler = cast(Any, source.batch_sampler)
            options["batch_sampler"] = loaders.JoinedBatches(sampler, joined, multiple_of)
        seed = args.seed if args.data_seed is None else args.data_seed
        self._loader = dpl.MicrobatchLoader(source.dataset, seed=seed, **given, **options)
        self._steps_in_epoch, self._skips = steps_in_epoch, not args.ignore_data_skip
        self._epoch, self._token = 0, None
        self._batches: Generator[Any, None, None] | None = None

    def take(self, token: Any, steps_done: int) -> Any:
        """Returns the next batch, or None at a stream's end. Each epoch comes with a new token."""
        if token is not self._token:
            self._token = token
            self._begin_epoch(steps_done)
        assert self._batches is not None
        return next(self._batches, None)

    def _begin_epoch(self, steps_done: int) -> None:
        if self._batches is not None:
            self._batches.close()
            self._epoch += 1
        elif steps_done:
            self._epoch, steps = divmod(steps_done, self._steps_in_epoch)
            position = steps * self._items_in_step if self._skips else 0
            place = {"epoch": self._epoch, "position": position, "next_epoch": self._epoch + 1}
            self._loader.load_state_dict(self._loader.state_dict() | place)
        self._loader.set_epoch(self._epoch)
        self._batches = cast(Generator[Any, None, None], iter(self._loader))

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
