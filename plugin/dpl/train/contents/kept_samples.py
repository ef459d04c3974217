"""Keeps a share's samples as they were before `collate_fn`, so that it can be cut again.

Slicing a collated microbatch would be a guess at its layout. Reading the samples again would not
work for a stream, nor for a dataset that opens its files only in workers.
"""

import contextlib
import copy
import io
import pickle
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from dpl.train.loader.shares import Share


class KeptSamples:
    def __init__(self, share: "Share", samples: Any) -> None:
        self.share = share
        self._packed: Tensor | None = None
        self._samples = _shallow_copies(samples)

    @property
    def is_at_hand(self) -> bool:
        return self._samples is not None or self._packed is not None

    def samples(self) -> Any:
        if self._packed is None:
            return _shallow_copies(self._samples)
        return pickle.loads(self._packed.numpy().data)

    def __getstate__(self) -> dict[str, Any]:
        """A worker sends one block of shared memory, which only a retry reads."""
        packed = self._packed
        if self._samples is not None:
            # Samples need not pickle for anything but a retry, which then says so.
            with contextlib.suppress(Exception):
                _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(self._samples)
                packed = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        return {"share": self.share, "_packed": packed, "_samples": None}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way is slow, and writes all of the tensor that a view is cut from."""
        if type(value) is not Tensor:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy(),)
        except (TypeError, RuntimeError):  # as for bfloat16
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _shallow_copies(samples: Any) -> Any:
    """A `collate_fn` may take entries out of the samples that it is given."""
    if not isinstance(samples, list):
        return samples
    return [copy.copy(s) if isinstance(s, MutableMapping | list) else s for s in samples]
