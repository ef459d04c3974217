"""Compares what the ranks report when the job ends.

Ranks end at different times, so this is no collective: rank 0 gets each rank's report with its
farewell (comm/job.py).
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from dpl.comm.gpu.exits import end_process
from dpl.errors import DplError
from dpl.train.group import training_groups
from dpl.train.loader.checks import audit, evaluations
from dpl.train.records.models import FinalWeights
from dpl.train.replicas import outside_step


class ExitReport(NamedTuple):
    weights: dict[Hashable, FinalWeights]  # by optimizer
    readings: dict[tuple[int, ...], evaluations.Readings]  # by the ranks of a loader's group


def report() -> ExitReport:
    own = ExitReport({}, {})
    for owner in training_groups():
        own.weights.update(owner.models.final_weights)
        if owner.tracker is not None:
            own.readings[owner.tracker.audit.ranks] = owner.tracker.audit.last_readings()
    return own


def compare(reports: Mapping[int, ExitReport]) -> None:
    """Runs on rank 0. `reports` is by global rank, and lacks those that have died."""
    try:
        outside_step.compare_final_weights({r: each.weights for r, each in reports.items()})
        audit.compare_last_readings({r: each.readings for r, each in reports.items()})
    except DplError as error:
        end_process(error)
