"""Holds the recorder of `dpl-run --compare`, for the layers that report to it.

In any other job there is none, and the package `dpl.compare` is never imported.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpl.compare.recorder import StepRecorder

recorder: "StepRecorder | None" = None


def ranks_represented(ranks: int) -> int:
    """Returns the number of ranks by which to multiply a batch size that is given per rank.

    That is `ranks`, except in the one process that is compared with a larger job.
    """
    return ranks if recorder is None or recorder.orders.follows is None else recorder.orders.ranks
