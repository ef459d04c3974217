"""Tells a gather what the loader knows of the batch: the samples' order, and which are filler."""

from typing import Any

from dpl.errors import MismatchError
from dpl.train.loader.iteration import Reader
from dpl.train.loader.shares import Share
from dpl.train.loader.tracker import tracker_for
from dpl.train.records.history import DIFFERENT_BATCHES
from dpl.train.results.gather import Gather


def of_batch_in_use(gather: Gather, value: Any, reader: Reader, share: Share, name: str) -> Any:
    """Collective. `share` and `name` are of the batch last yielded, in case none is in use."""
    tracker, gives = tracker_for(gather.group), bool(share.own)
    if batch := tracker.batch_of(reader, value):
        share, name, gives = batch.share, batch.weight.batch, not batch.weight.filler
        gather = gather._replace(repeats=(share.own, share.own + batch.repeated_rows))
    order, own_order = (share.order, None) if reader.split else (None, share.order)
    gather = gather._replace(
        details=(("batch", name),), gives=gives, order=order, own_order=own_order
    )
    # A later batch is not checked, since a short one may fit another dimension by chance.
    reader.first_gathered = reader.first_gathered or name
    if reader.first_gathered == name:
        loop = reader.resume_after
        has_ended = loop is not None and loop.exhausted and loop.yielded > 1
        rows = loop.rows if loop and has_ended and loop.had_filler else None
        gather = gather._replace(samples=share.total, rows_in_loop=rows)
    try:
        gathered = gather.value(value)
    except MismatchError as error:
        error.add_note(f"If it is the batches that differ: {DIFFERENT_BATCHES}")
        raise
    if batch:
        tracker.compare_loaders(batch)
    return gathered
