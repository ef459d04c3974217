"""Gives each term of a loss the factor that makes it a mean over the whole batch's count.

The reducer multiplies a rank's gradients by its *share*, which is its rows over the ranks' total.
A term that should count otherwise gets a factor at its node in the graph: the part that it should
have, over that share. Counts and factors stay on the device.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.gradients.launching import OPENING, REOPENING
from dpl.train.graphs import kind_of
from dpl.train.group import TrainingGroup
from dpl.train.weighting import counts, loss_terms, script_factors, weights
from dpl.train.weighting.backward_call import BackwardCall
from dpl.train.weighting.loss_terms import Head
from dpl.train.weighting.terms import leaves_out

if TYPE_CHECKING:
    from dpl.train.loader.iteration import Batch
    from dpl.train.loader.stored import UnknownBatch

    AnyBatch = Batch | UnknownBatch

_BY_SAMPLE: tuple[str, ...] = ("a term for each sample",)
_REPEATS, _GOES_ON = "repeats a pass", "adds to its last pass"
_NOT_ADDED_UP = (
    "this loss is a mean over a count that differs between the ranks, as with ignore_index or a "
    "mask. dpl cannot add those counts up, since the ranks' losses have different terms, or some "
    "rank has skipped this pass under no_sync(). Compute every term on every rank, even where it "
    "is over nothing, or give the loader a weight_fn that returns the count. To weight the ranks "
    'by their samples, give DistributedOptimizer loss_reduction="mean".'
)
_OUTSIDE_LOOP = (
    "this pass is outside the loop over a dpl loader, and its loss is a mean over a count that "
    "differs between the ranks, as with ignore_index or a mask. dpl cannot add those counts up, "
    "since the ranks' losses have different terms or factors, or a factor is a tensor. Call "
    "dpl.set_weight(count) before the pass. If the script weights the ranks itself, give "
    'DistributedOptimizer loss_reduction="mean".'
)
_REPEATED_WITH_OTHER_COUNTS = (
    "this rank repeats a pass that has raised, but its loss now has another count, as with a new "
    "random mask. The other ranks have weighted their passes by the first one. Repeat the pass on "
    "the same samples and mask, or on all ranks."
)


class _Opening(NamedTuple):
    terms: tuple[str, ...]
    own: list[counts.Count]  # this rank's counts for those
    totals: Tensor | None  # all ranks'; None if their terms differ
    combinations: int  # the group's count of calls that have brought the ranks' values together

    def has_counts(self, own: list[counts.Count]) -> bool:
        """On a GPU this waits for the counts."""
        return list(map(float, own)) == list(map(float, self.own))


def weigh_by_counts(
    owner: TrainingGroup, batch: "AnyBatch", head: Head, call: BackwardCall
) -> bool:
    """Collective if the pass reaches the group's model. Says if the terms have their factors."""
    reducer = owner.reducer
    if reducer is None:
        return False
    first = None
    if any(each.parameters and each.syncing for each in reducer.sets.all()):
        first = next(filter(None, map(reducer.set_that_reduces, call.leaves())), None)
    if first is None and not _needs_own_round(owner, batch, head, call):
        batch.had_local_pass = True
        return False
    weights.begin_pass(owner.group, accumulating=False)
    rows = batch.rows_in(head) if owner.weight.own else 0
    terms = _terms_of(head, batch, rows, first is not None and first.is_local)
    own = [mean.weight if rows else 0 for mean in head.means]

    if batch.is_known and terms is not _BY_SAMPLE:
        script_factors.compare_factors(owner, script_factors.read_factors(owner, head, rows))
    opening = _open(owner, call, first, batch, terms, own)

    def keep_if_failed(error: object, *_: object) -> None:
        if error:
            batch.failed_openings[first is None] = opening

    call.hooks.push(keep_if_failed)
    if opening.totals is None:
        if rows and terms is not _BY_SAMPLE and rows not in head.divisors:
            message = _NOT_ADDED_UP if batch.is_known else _OUTSIDE_LOOP
            for mean in head.means:
                owner.objections.refuse_if(leaves_out(mean, rows), message)
        return False
    if rows:
        on_cpu = opening.totals.is_cpu  # where plain numbers cost less
        *by_term, last = opening.totals.tolist() if on_cpu else opening.totals.unbind()
        if first is None:
            inverse_share = last / owner.weight.own
        else:
            inverse_share = (batch.share.total - last) / batch.weight.own
        _scale_terms(head, own, by_term, inverse_share, call)
    return True


def _needs_own_round(
    owner: TrainingGroup, batch: "AnyBatch", head: Head, call: BackwardCall
) -> bool:
    """For a pass that the reducer does not open beforehand.

    That is one under fully_shard, join() or no_sync(), or one whose graph shows no parameter.
    """
    if any(model.is_reached_by(call.leaves()) for model in owner.fsdp_models):
        return True
    sets = [each for each in owner.gradient_sets if each.parameters and each.reduces]
    is_hidden = bool(sets or owner.fsdp_models) and call.hides_parameters()
    if is_hidden and all(each.syncing for each in sets):
        return True
    # A local pass may be over a part of the share, whose count says nothing of the whole batch's.
    if not (owner.is_joined or loss_terms.spans_share(head, batch.rows_in(head), batch.rows)):
        return False
    return is_hidden or any(id(leaf) in each.ids for leaf in call.leaves() for each in sets)


def _open(
    owner: TrainingGroup,
    call: BackwardCall,
    first: GradientSet | None,
    batch: "AnyBatch",
    terms: tuple[str, ...],
    own: list[counts.Count],
) -> _Opening:
    """Adds up the counts, also for a pass that has raised and that only some ranks repeat."""
    failed: _Opening | None = batch.failed_openings.pop(first is None, None)
    combinations = owner.history.combinations
    if first is not None:
        totals = _add_up_at_opening(owner, first, batch, terms, own, failed is not None)
    else:
        totals = _add_up_in_own_round(owner, call, terms, own, failed)
    if totals is None and failed and failed.totals is not None and failed.terms == terms:
        if failed.has_counts(own):  # the other ranks have used the totals of the first try
            return failed
        if batch.is_known:
            owner.objections.refuse(_REPEATED_WITH_OTHER_COUNTS)
    return _Opening(terms, own, totals, combinations)


# All ranks come to one of these two, whatever their heads are, since those may differ.


def _add_up_at_opening(
    owner: TrainingGroup,
    first: GradientSet,
    batch: "AnyBatch",
    terms: tuple[str, ...],
    own: list[counts.Count],
    is_repeated: bool,
) -> Tensor | None:
    assert owner.reducer is not None
    # The last count is of the samples that a collate_fn has dropped, which changes the shares.
    dropped = batch.share.own - batch.weight.own
    summed = counts.on_device([*own, dropped]) if _has_counts(terms) else None
    header = REOPENING if is_repeated else OPENING
    is_open = owner.reducer.open_pass(header, first, terms, summed, is_repeated or batch.unsure)
    return summed if is_open else None


def _add_up_in_own_round(
    owner: TrainingGroup,
    call: BackwardCall,
    terms: tuple[str, ...],
    own: list[counts.Count],
    failed: _Opening | None,
) -> Tensor | None:
    """A repeated pass must not be added up with the next pass of the ranks that had no failure.

    Those cannot repeat it unless a collective has told them, or while they keep its gradients.
    """
    is_untold = failed is not None and failed.combinations == owner.history.combinations
    said = counts.Counted(
        terms if _has_counts(terms) else (),
        "" if owner.is_joined else owner.weight.batch,
        is_missing=terms is _BY_SAMPLE,
        wish=_REPEATS if failed else _GOES_ON if _adds_to_local_pass(owner, call) else None,
    )
    while True:
        totals = counts.add_up(owner, said, [*own, owner.weight.own], is_untold)
        if not totals.wishes >= {_REPEATS, _GOES_ON}:
            return totals.counts if said.terms else None
        if failed:  # the other ranks ask again, for this rank's next pass
            return None


def _adds_to_local_pass(owner: TrainingGroup, call: BackwardCall) -> bool:
    return any(
        each.is_local
        and any(id(leaf) in each.ids for leaf in call.leaves())
        and not each.accumulation.changed_by_script()
        for each in owner.gradient_sets
    )


def _has_counts(terms: tuple[str, ...]) -> bool:
    return bool(terms) and terms is not _BY_SAMPLE


def _scale_terms(
    head: Head,
    own: list[counts.Count],
    totals: Sequence[counts.Count],
    inverse_share: counts.Count,
    call: BackwardCall,
) -> None:
    for mean, weight, total in zip(head.means, own, totals, strict=True):
        part = mean.further_product if mean.divides else weight
        factor = counts.scaled_part(inverse_share, part, total)
        if mean.divides:
            call.replace_division(mean.node, factor)
        else:
            call.scale(mean.node, factor)
    for node in head.sums:
        call.scale(node, inverse_share)


def _terms_of(
    head: Head, batch: "AnyBatch", rows: float, after_local_pass: bool
) -> tuple[str, ...]:
    """Describes the head for the other ranks. Counts are used only if all that have some agree."""
    # A script that takes its samples one by one means a mean over them, whatever each term is over.
    in_turn = batch.had_local_pass and after_local_pass
    # Where the shares are uneven, the ranks' numbers of terms show that by themselves.
    in_one_sum = batch.even and rows > 1 and head.is_by_sample(rows)
    if head.means and (in_turn or in_one_sum or head.loops_over_share(rows)):
        return _BY_SAMPLE
    kinds = [kind_of(mean.node) for mean in head.means]
    # With no batch of a loader, a factor that is not the same on all ranks may be the script's own
    # way of weighting them, which must not be applied twice.
    factors = () if batch.is_known else head.factors()
    if factors is None or not (head.means or head.sums):
        return ()
    return (*kinds, f"rows {factors}" if factors else "rows")
