"""Gives each term of a loss the factor that makes it a mean over the whole batch's count.

The reducer multiplies a rank's gradients by its *share*, which is its rows over the ranks' total.
A term that should count otherwise gets a factor at its node in the graph: the part that it should
have, over that share. Counts and factors stay on the device.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.gradients.pending_scale import Scalar
from dpl.train.graphs import kind_of
from dpl.train.group import TrainingGroup
from dpl.train.losses import loss_terms
from dpl.train.losses.loss_terms import Head
from dpl.train.losses.terms import leaves_out
from dpl.train.weighting import count_round, counts, local_parameters, weights
from dpl.train.weighting.backward_call import BackwardCall
from dpl.train.weighting.checks import script_factors
from dpl.train.weighting.count_round import OPENING, REPEATED, UNREDUCED, Counted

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
    own: list[Scalar]  # this rank's counts for those
    totals: Tensor | None  # all ranks'; None if their terms differ
    combinations: int  # the group's count of calls that have brought the ranks' values together

    def has_counts(self, own: list[Scalar]) -> bool:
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
        if batch.is_known and script_factors.are_due(owner) and call.reached(owner.steppers):
            rows = batch.rows_in(head)
            passes = script_factors.read(head, rows, by_counts=False) if rows > 1 else []
            script_factors.note(owner, "part", passes)
        batch.had_local_pass = True
        return False
    weights.begin_pass(owner.group, accumulating=False)
    rows = batch.rows_in(head) if owner.weight.own else 0
    terms = _terms_of(head, batch, rows, first is not None and first.is_local)
    own = [mean.weight if rows else 0 for mean in head.means]

    said = Counted(terms if terms is not _BY_SAMPLE else (), is_missing=terms is _BY_SAMPLE)
    if batch.is_known and not batch.failed_openings and script_factors.are_due(owner):
        passes = [] if terms is _BY_SAMPLE else script_factors.read(head, rows)
        script_factors.note(owner, "share", passes)
    opening = _open(owner, call, first, batch, said, own)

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
        *by_term, all_rows = opening.totals.tolist() if on_cpu else opening.totals.unbind()
        _scale_terms(owner, head, own, by_term, all_rows / owner.weight.own, call)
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
    said: Counted,
    own: list[Scalar],
) -> _Opening:
    """Adds up the counts, also for a pass that has raised and that only some ranks repeat.

    All ranks come here, whatever their heads are, since those may differ.
    """
    failed: _Opening | None = batch.failed_openings.pop(first is None, None)
    combinations, with_rows = owner.history.combinations, [*own, owner.weight.own]
    if first is not None:
        assert owner.reducer is not None
        with owner.reducer.launcher_before_autograd(first).proposing() as proposal:
            header = REPEATED if failed else OPENING
            found = count_round.add_up(owner, header, said, with_rows, proposal, batch.unsure)
        totals = found.counts
    else:
        totals = _add_up_unreduced(owner, call, said, with_rows, failed)
    totals = totals if said.terms else None
    if totals is None and failed and failed.totals is not None and failed.terms == said.terms:
        if failed.has_counts(own):  # the other ranks have used the totals of the first try
            return failed
        if batch.is_known:
            owner.objections.refuse(_REPEATED_WITH_OTHER_COUNTS)
    return _Opening(said.terms, own, totals, combinations)


def _add_up_unreduced(
    owner: TrainingGroup,
    call: BackwardCall,
    said: Counted,
    own: list[Scalar],
    failed: _Opening | None,
) -> Tensor | None:
    """A repeated pass must not be added up with the next pass of the ranks that had no failure.

    Those cannot repeat it unless a collective has told them, or while they keep its gradients.
    """
    is_untold = failed is not None and failed.combinations == owner.history.combinations
    said = said._replace(
        batch="" if owner.is_joined else owner.weight.batch,
        note=_REPEATS if failed else _GOES_ON if _adds_to_local_pass(owner, call) else "",
    )
    while True:
        found = count_round.add_up(owner, REPEATED if is_untold else UNREDUCED, said, own)
        if not found.notes >= {_REPEATS, _GOES_ON}:
            return found.counts
        if failed:  # the other ranks ask again, for this rank's next pass
            return None


def _adds_to_local_pass(owner: TrainingGroup, call: BackwardCall) -> bool:
    return any(
        each.is_local
        and any(id(leaf) in each.ids for leaf in call.leaves())
        and not each.accumulation.changed_by_script()
        for each in owner.gradient_sets
    )


def _scale_terms(
    owner: TrainingGroup,
    head: Head,
    own: list[Scalar],
    totals: Sequence[Scalar],
    inverse_share: Scalar,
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
    if local_parameters.may_exist(owner):
        factors = dict.fromkeys(head.sums, inverse_share)
        for mean, weight, total in zip(head.means, own, totals, strict=True):
            factors[mean.node] = counts.scaled_part(inverse_share, weight, total)
        local_parameters.undo_factors(owner, call, factors)


def _terms_of(
    head: Head, batch: "AnyBatch", rows: float, after_local_pass: bool
) -> tuple[str, ...]:
    """Describes the head for the other ranks. Counts are used only if all that have some agree."""
    # A script that takes its samples one by one means a mean over them, whatever each term is over.
    in_turn = (
        batch.had_local_pass
        and after_local_pass
        and not loss_terms.spans_share(head, rows, batch.rows)
    )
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
