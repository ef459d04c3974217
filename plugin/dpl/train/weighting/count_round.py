"""Adds up a loss's counts over the ranks, in one round.

That round opens a backward pass, or ends a loop over microbatches. A pass also reserves
its buckets in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dpl.comm.backends.base import Reduction
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.train.gradients.launching import Proposal
from dpl.train.gradients.pending_scale import Scalar
from dpl.train.group import TrainingGroup
from dpl.train.records.history import SKIPPED_PASS
from dpl.train.weighting import counts

# All ranks make a pass that is to be reduced, unless they have no data.
OPENING = Header("opening", "backward")
# They need not make the same passes under no_sync(). So a rank that waits in any other call takes
# part in a round of this kind, and says whether it has samples that are missing from the sum.
KIND = "counts of a loss"
UNREDUCED = Header(KIND, KIND)
# This one meets only ranks that repeat a failed pass too, and gives way to any other call.
REPEATED = Header("counts of a repeated pass", KIND)

_NO_BUCKETS = Proposal()


class Counted(NamedTuple):
    """What a rank says of its counts. They are added up if all that have some agree on this."""

    terms: tuple[str, ...] = ()  # one for each count; the last count is the rank's rows
    batch: str = ""
    is_missing: bool = False  # the rank has samples, but has not come to this pass
    note: str = ""  # for the caller on the other ranks; it may differ


class CountTotals(NamedTuple):
    counts: Tensor | None = None  # None if the ranks did not agree, or had no terms
    notes: frozenset[str] = frozenset()


def add_up(
    owner: TrainingGroup,
    header: Header,
    own: Counted,
    own_counts: Sequence[Scalar],
    proposal: Proposal = _NO_BUCKETS,
    optional: bool = False,
) -> CountTotals:
    """Collective. Without terms, `own_counts` holds just the rows."""
    summed = counts.on_device(own_counts) if own.terms else None
    operation = _operation(header, own, summed, own_counts[-1], proposal)
    operation.optional, operation.site = optional or header is REPEATED, proposal.site
    if header is OPENING:
        operation.advice = SKIPPED_PASS
    return owner.scheduler.run(operation) or CountTotals()


def shadow(header: Header, has_samples: bool) -> Operation:
    """A rank that owes a reduced pass is found out at its end, so it need not say so here."""
    own = Counted(is_missing=has_samples and header != OPENING)
    return _operation(header, own, None, 0, _NO_BUCKETS)


def _operation(
    header: Header, own: Counted, given: Tensor | None, rows: Scalar, proposal: Proposal
) -> Operation:
    def run(comm: Communicator, everyone: AllMetadata) -> CountTotals:
        said, proposed = zip(*everyone, strict=True)
        terms = {each.terms for each in said if each.terms}
        batches = {each.batch for each in said if each.batch}
        summed = None
        if len(terms) == 1 and len(batches) < 2 and not any(each.is_missing for each in said):
            summed = counts.on_device([*[0] * (len(*terms) - 1), rows]) if given is None else given
            comm.allreduce([summed], Reduction())
        if len(set(proposed)) == 1:
            proposal.reserve(comm)
        return CountTotals(summed, frozenset([each.note for each in said]))

    operation = Operation(header, run, (own, proposal.buckets))
    operation.on_host_if_equal = given is None
    return operation
