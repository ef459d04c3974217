"""Compares the replicas once more when the job ends, as the last step left them.

Each rank takes its checksums when its optimizer is dropped or its process ends.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

from torch.optim import Optimizer

from dpl.comm import cuda, last_words, world
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.job import at_exit, this_job
from dpl.comm.warn import warn
from dpl.errors import group_by_value, name_ranks, outvoted
from dpl.train.replicas import checksums
from dpl.train.replicas.inventory import is_plain
from dpl.train.replicas.last_update import LastUpdate
from dpl_launcher.runtime import reporting

_MOST_RECORDS = 8
_pending: "list[weakref.finalize[Any, Any]]" = []


class Record(NamedTuple):
    site: str
    steps: int
    sums: checksums.Checksums


def watch(optimizer: Optimizer, update: LastUpdate, scheduler: GroupScheduler, number: int) -> None:
    """`number` tells the optimizer from the group's others."""
    _register()
    key = scheduler.ranks, scheduler.key, number
    _pending[:] = [each for each in _pending if each.alive]
    _pending.append(weakref.finalize(optimizer, _record, update, key, call_site()))
    _pending[-1].atexit = False


@cache
def _register() -> None:
    at_exit(_record_all)


def _record_all() -> None:
    for finalizer in _pending:
        finalizer()


def _record(update: LastUpdate, key: Hashable, site: str) -> None:
    if (
        not update.steps
        or update.drift_reported
        or this_job().pid != os.getpid()
        or reporting.has_failed()
    ):
        return
    if not all(p.is_cpu for _, p in update.named) and not _may_wait_for_gpu():
        return
    # It is usual for the first rank to go on alone, as to export the best or the averaged weights.
    if update.is_first and not update.holds():
        return
    trained = [each for each in update.named if each[1].requires_grad and is_plain(each[1])]
    records = last_words.on("replicas")
    records[key] = Record(site, update.steps, checksums.by_name(trained))
    if len(records) > _MOST_RECORDS:
        del records[next(iter(records))]


def _may_wait_for_gpu() -> bool:
    if not world.is_initialized():
        return False
    schedulers = list(world.engine().schedulers.values())
    stuck = any(scheduler.broken or scheduler.busy for scheduler in schedulers)
    return not (stuck or cuda.api.is_current_stream_capturing())


def _compare(by_rank: dict[int, dict[Any, Record]]) -> None:
    by_optimizer: dict[Any, dict[int, Record]] = defaultdict(dict)
    for rank, records in by_rank.items():
        for key, record in records.items():
            by_optimizer[key][rank] = record
    for (ranks, *_), held in by_optimizer.items():
        if (first := held.get(ranks[0])) is None:
            continue
        alike = {rank: each.sums for rank, each in held.items() if each.steps == first.steps}
        for name, sums in checksums.differing(alike).items():
            odd = name_ranks(outvoted(group_by_value(sums.items()).values()))
            return warn(
                f"the replicas have drifted apart: at the end of the job, after step {first.steps} "
                f"of the optimizer wrapped here, parameter {name} differs on {odd}. Change weights "
                "on all ranks alike, or declare what is one rank's own with dpl.local().",
                site=first.site,
            )


last_words.readers["replicas"] = _compare
