"""Compares the replicas where no step() does: in a long run of passes, and when the job ends."""

import math
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.optim import Optimizer

from dpl.comm import cuda, world
from dpl.comm.job import at_exit, this_job
from dpl.comm.warn import refuse
from dpl.errors import group_by_value, name_ranks, outvoted
from dpl.train.group import training_group
from dpl.train.records.models import FinalWeights
from dpl.train.replicas import checksums
from dpl.train.replicas.comparison import Gather, compare_replicas, differences, first_given
from dpl.train.replicas.drift import LastUpdate, is_due
from dpl.train.replicas.inventory import Named, is_plain
from dpl_launcher.runtime import reporting

if TYPE_CHECKING:
    from dpl.train.step import Stepper

_MOST_RECORDS = 8


class PassCheck:
    """Counts one group's passes since its last step. It runs inside their matched operations.

    A script may mean what it finds: it may perturb each rank's weights for a pass, and undo that.
    """

    def __init__(self) -> None:
        self._passes = 0
        self._longest = 1  # a run no longer than an earlier one is accumulation, and costs nothing
        self._weights_seen: set[int] = set()
        self._warned = False

    def note_step(self) -> None:
        self._longest, self._passes = max(self._longest, self._passes), 0
        self._weights_seen.clear()

    def count_pass(self) -> bool:
        """Says whether a check is due."""
        self._passes += 1
        return self._passes > self._longest and is_due(self._passes) and not self._warned

    def run(self, gather: Gather, stepper: "Stepper | None") -> str | None:
        """Returns an objection, if any. A rank that made no pass gives no `stepper`."""
        trained, warning = None, None
        if stepper is not None:
            replica = stepper.replica
            trained = [each for each in replica.named if replica.is_trained(each[1])]
        if drift := compare_replicas(gather, trained):
            warning = (
                f"the replicas have drifted apart: parameter {drift.name} differs after "
                f"{self._passes} backward passes with no step() of a wrapped optimizer. A hook "
                "that updates during backward sees the local gradient: update after backward, or "
                "call step() of a wrapped optimizer in the hook."
            )
        elif stepper is not None and trained and self._skips_clipping(stepper, trained):
            warning = (
                f"max_grad_norm is not applied: the weights have changed during {self._passes} "
                f"backward passes, but step() of the wrapped {stepper.replica.kind} has not been "
                "called. Wrap the optimizer that makes the update, or call dpl.clip_grad_norm_."
            )
        warning = first_given(gather, warning)
        self._warned = warning is not None
        return warning

    def _skips_clipping(self, stepper: "Stepper", trained: Named) -> bool:
        if stepper.settings.max_grad_norm in (None, math.inf) or stepper.drift.steps:
            return False
        self._weights_seen.add(checksums.of_all([parameter for _, parameter in trained]))
        return len(self._weights_seen) > 2


# The end of the job. Ranks end at different times, so each sends its checksums to rank 0.


class Trained(NamedTuple):
    """What an optimizer has trained, when it is dropped or its process ends."""

    steps: int
    weights: Named


def compare_at_exit(
    optimizer: Optimizer,
    ranks: tuple[int, ...],
    key: Hashable,
    trained: Callable[[], Trained | None],
    site: str,
    advice: str,
) -> None:
    """`key` names the optimizer alike on all `ranks`. `trained` must not hold the optimizer."""
    records = training_group(None).models.final_weights  # the whole job's outlast shutdown()
    finalizer = weakref.finalize(optimizer, _record, records, (ranks, key), trained, site, advice)
    finalizer.atexit = False  # it must run before the job's own exit hook, which sends the records
    at_exit(finalizer)


def trained_by(update: LastUpdate) -> Trained | None:
    """Returns a wrapped optimizer's weights, unless comparing them would tell nothing new."""
    if not update.steps or update.drift_reported or not _can_read(update.named):
        return None
    # It is usual for the first rank to go on alone, as to export the best or the averaged weights.
    if update.is_first and not update.holds():
        return None
    return Trained(update.steps, update.named)


def _record(
    records: dict[Hashable, FinalWeights],
    key: Hashable,
    trained: Callable[[], Trained | None],
    site: str,
    advice: str,
) -> None:
    if this_job().pid != os.getpid() or reporting.has_failed():
        return
    if (found := trained()) is None or not _can_read(found.weights):
        return
    weights = [each for each in found.weights if each[1].requires_grad and is_plain(each[1])]
    records[key] = FinalWeights(site, advice, found.steps, checksums.by_name(weights))
    if len(records) > _MOST_RECORDS:
        del records[next(iter(records))]


def _can_read(weights: Named) -> bool:
    """Reading from a GPU could wait for ever behind a transfer that has failed."""
    if all(parameter.is_cpu for _, parameter in weights):
        return True
    if not world.is_initialized():
        return False
    schedulers = list(world.engine().schedulers.values())
    stuck = any(scheduler.broken or scheduler.busy for scheduler in schedulers)
    return not (stuck or cuda.api.is_current_stream_capturing())


def compare_final_weights(by_rank: dict[int, dict[Hashable, FinalWeights]]) -> None:
    by_optimizer: dict[Any, dict[int, FinalWeights]] = defaultdict(dict)
    for rank, records in by_rank.items():
        for key, record in records.items():
            by_optimizer[key][rank] = record
    for (ranks, _), held in by_optimizer.items():
        if (first := held.get(ranks[0])) is None:
            continue
        alike = {rank: each.sums for rank, each in held.items() if each.steps == first.steps}
        for name, sums in differences(alike).items():
            odd = name_ranks(outvoted(group_by_value(sums.items()).values()))
            return refuse(
                f"the replicas have drifted apart: at the end of the job, after step {first.steps} "
                f"of the optimizer at this line, parameter {name} differs on {odd}. {first.advice}",
                site=first.site,
            )
