"""Deals a Trainer's evaluation batches out to the ranks, whole, so that each sample counts once."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from torch.utils import data
from transformers.trainer_utils import has_length

import dpl
from dpl.frameworks import loaders

_PADDING = -100  # Trainer's


class EvaluationShares(DataLoaderStateMixin):
    """Takes the place of a loader that Accelerate has prepared, which would repeat samples."""

    def __init__(self, source: data.DataLoader[Any], accelerator: Any, args: Any) -> None:
        options = loaders.options_of(source)
        if loaders.is_stream(source):
            options |= {"batch_size": source.batch_size, "drop_last": source.drop_last}
        else:
            options["batch_sampler"] = source.batch_sampler
        self._loader = dpl.DataLoader(source.dataset, scaling="weak", seed=args.seed, **options)
        dpl.local(self._loader)  # Trainer combines what there is to combine, which may be nothing
        self._accelerator, self._args = accelerator, args
        self.dataset, self.batch_size = source.dataset, source.batch_size
        self.gradient_state = accelerator.gradient_state
        self.samples_read = 0  # by this rank, in the last loop
        if args.batch_eval_metrics and not has_length(self):
            raise dpl.DplError("batch_eval_metrics needs a dataset with a length, under dpl")

    @classmethod
    def of(cls, prepared: Any, trainer: Any) -> "EvaluationShares":
        """They stay with the prepared loader, which Trainer keeps if its workers are to persist."""
        if "dpl_shares" not in vars(prepared):
            source = trainer.accelerator.source_of(prepared)
            prepared.dpl_shares = cls(source, trainer.accelerator, trainer.args)
        shares: EvaluationShares = prepared.dpl_shares
        return shares

    @property
    def is_filler(self) -> bool:
        return not self._loader.samples

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        length, self.samples_read = len(self) if has_length(self) else None, 0
        self.begin()
        try:
            with self._accelerator.gathering(self.gather):
                for number, batch in enumerate(self._loader, 1):
                    self.end_of_dataloader = number == length
                    self.samples_read += self._loader.samples
                    yield send_to_device(batch, self._args.device)
        finally:
            self.end()

    def gather(self, value: Any) -> Any:
        """Joins the ranks' results for the batch in use."""
        as_objects = self._args.eval_use_gather_object and isinstance(value, list)
        if as_objects or not _is_tensors(value):
            return list(chain(*dpl.allgather_object([] if self.is_filler else value)))
        return recursively_apply(self._gather_rows, value)

    def _gather_rows(self, tensor: Tensor) -> Any:
        rows = torch.atleast_1d(tensor)
        # Trainer repeats a batch's loss for as many samples as a full batch has.
        if 0 < self._loader.samples < self._args.eval_batch_size:
            rows = rows[: self._loader.samples]
        return self._loader.gather(rows.contiguous(), pad=_PADDING)


def _is_tensors(value: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, value, error_on_other_type=True)
    except TypeError:
        return False
    return True
