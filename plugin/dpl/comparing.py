"""Holds the recorder of `dpl-run --compare`, for the layers that report to it.

In any other job there is none, and the package `dpl.compare` is never imported.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpl.compare.recorder import StepRecorder

recorder: "StepRecorder | None" = None
