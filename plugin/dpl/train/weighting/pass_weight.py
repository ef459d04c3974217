"""Decides how much a rank's backward pass counts, as it begins: see `weigh_pass`.

The reducer multiplies a rank's gradients by its *share*, which is its weight over the ranks' total.
A term of the loss that should count otherwise gets a factor at its node in the graph: the part that
it should have, over that share. Counts and factors stay on the device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train import graphs
from dpl.train.gradients.state import Join
from dpl.train.graphs import Root
from dpl.train.group import TrainingGroup, training_groups
from dpl.train.weighting import loss_terms, weights
from dpl.train.weighting.loss_terms import Head

if TYPE_CHECKING:
    from dpl.train.loader.iteration import Batch
    from dpl.train.step import Stepper

_NO_HEAD = Head([], [], True, set())
_BY_SAMPLE: tuple[str, ...] = ("a term for each sample",)
_MIXED = (
    'this loss adds a torch loss with reduction="sum" to other terms, and dpl cannot tell whether '
    "those are sums over the samples too. If all are, give DistributedOptimizer loss_reduction="
    '"sum". Otherwise divide each sum over the samples by their number, and give loss_reduction='
    '"mean" if a sum over something else remains.'
)


class BackwardCall(NamedTuple):
    """One call of backward()."""

    roots: Sequence[Root]
    inputs: Sequence[Root]  # if there are any, only these get gradients
    hooks: ExitStack  # closed when the call returns

    @property
    def loss(self) -> Tensor | None:
        root = self.roots[0] if len(self.roots) == 1 else None
        return root if isinstance(root, Tensor) and root.numel() == 1 and root.grad_fn else None

    def leaves(self) -> Iterator[Any]:
        """Yields the tensors that get a gradient, those nearest to the loss first."""
        if self.inputs:
            return (getattr(getattr(each, "node", 0), "variable", each) for each in self.inputs)
        return (leaf for leaf, _ in graphs.leaves_behind(self.roots))


class _Opening(NamedTuple):
    terms: tuple[str, ...]
    totals: Tensor | None  # all ranks' counts for those; None if their terms differ


@cache
def watch_backward_calls() -> None:
    """No hook of torch's runs before a backward pass begins, or is told where that begins."""
    _torch.wrap_backward(_backward)


@no_compile
def _backward(run: Callable[[], Any], roots: Sequence[Root], inputs: Sequence[Root]) -> Any:
    with ExitStack() as hooks:
        for owner in training_groups() if world.is_initialized() else ():
            weigh_pass(owner, BackwardCall(roots, inputs, hooks))
        return run()


def weigh_pass(owner: TrainingGroup, call: BackwardCall) -> None:
    """Makes a backward call count as the first of these says. Filler always counts 0.

    1. The script, by set_weight, a weight_fn, auto_weight=False or loss_reduction=.
    2. The counts and reductions that autograd has recorded at the head of the loss.
    3. The rows of this rank's share of the loader's batch.
    """
    tracker = owner.tracker
    loop = tracker.microbatch_loop if tracker else None
    if loop:
        loop.before_backward(call.roots, call.hooks)
    if _torch.current_task() != -1:  # a part of another pass, as under reentrant checkpointing
        return
    if tracker:
        tracker.before_backward(call.roots, call.hooks)  # which sets the script's weight, or rows
    for model in list(owner.fsdp_models):
        model.before_backward()
    microbatch = loop.weight if loop else None
    if tracker and tracker.is_pinned and microbatch is None:  # a pipeline has its own weights
        return

    steppers = list(owner.steppers.values())
    declared = _declared_reduction(steppers, call)
    if declared == "sum" and call.loss is not None:
        _make_sums(owner, [call.loss.grad_fn], microbatch, call)
    batch = tracker.weighed_by_rows if tracker and declared == "auto" else None
    # A line search needs a closure's loss to fit its gradients, and that loss is averaged by rows.
    if batch is None or any(stepper.is_stepping for stepper in steppers):
        return
    if microbatch is None and owner.scheduler.size == 1:
        return

    head = _NO_HEAD if call.loss is None else loss_terms.read_head(call.loss)
    if head.sums and not _trained_by(steppers, call):
        head = _NO_HEAD
    if head.sums and (head.means or head.has_others):
        raise DplError(_MIXED)
    if microbatch is not None or not _weigh_by_counts(owner, batch, head, call):
        _make_sums(owner, head.sums, microbatch, call)


def _declared_reduction(steppers: list["Stepper"], call: BackwardCall) -> str:
    if all(stepper.loss_reduction == "auto" for stepper in steppers):
        return "auto"
    declared = {stepper.loss_reduction for stepper in _trained_by(steppers, call)} - {"auto"}
    if len(declared) > 1:
        raise DplError('this pass trains optimizers with loss_reduction="mean" and with "sum"')
    return next(iter(declared), "auto")


def _trained_by(steppers: list["Stepper"], call: BackwardCall) -> list["Stepper"]:
    """Lists the optimizers whose models the call reaches."""
    found = [each for each in steppers if each.replica.inventory.sharded]  # FSDP hides its leaves
    left = {each: set(map(id, each.replica.parameters)) for each in steppers if each not in found}
    for leaf in call.leaves() if left else ():
        for stepper in [each for each, ids in left.items() if id(leaf) in ids]:
            found.append(stepper)
            del left[stepper]
        if not left:
            break
    return found


def _make_sums(
    owner: TrainingGroup, nodes: list[Any], microbatch: float | None, call: BackwardCall
) -> None:
    """Has these terms add up over the ranks and microbatches, rather than be averaged."""
    if not nodes:
        return
    weights.begin_pass(owner.group, accumulating=True)  # which completes the total
    if owner.reducer is not None and owner.reducer.state.join is not Join.OFF:
        raise DplError(
            "a summed loss cannot be used inside dpl.join(), where no rank knows beforehand how "
            "many take part in a pass. Take the mean, or use dpl.DataLoader(split=False)."
        )
    own = owner.weight.own if microbatch is None else microbatch
    for node in nodes if own else ():
        _scale(node, owner.weight.total / own, call)


def _weigh_by_counts(owner: TrainingGroup, batch: "Batch", head: Head, call: BackwardCall) -> bool:
    """Collective if the pass will be reduced. Says whether the head's terms have their factors.

    All ranks open the pass here, whatever their heads are, since those may differ.
    """
    reducer, first = owner.reducer, None
    if reducer and any(each.parameters and each.state.syncing for each in reducer.sets.all()):
        first = next(filter(None, map(reducer.set_that_reduces, call.leaves())), None)
    if reducer is None or first is None:
        batch.had_local_pass = True
        return False
    weights.begin_pass(owner.group, accumulating=False)
    rows = owner.weight.own
    terms = _terms_of(head, batch, rows, after_local_pass=first.state.is_local)
    # The last count is of the samples that a collate_fn has dropped, which changes the shares.
    counts = [*(mean.denominator if rows else 0 for mean in head.means), batch.share.own - rows]

    # Only this rank may be repeating a pass that has raised, so it must not open a second.
    if (opening := batch.opening) is None:
        summed = _on_device(counts) if terms and terms is not _BY_SAMPLE else None
        opening = _Opening(terms, summed if reducer.open_pass(first, terms, summed) else None)
    call.hooks.push(lambda error, *_: setattr(batch, "opening", opening if error else None))
    if opening.totals is None or opening.terms != terms:
        return False
    if not rows:
        return True

    on_cpu = opening.totals.is_cpu  # where plain numbers cost less
    *totals, dropped = opening.totals.tolist() if on_cpu else opening.totals.unbind()
    inverse_share = (batch.share.total - dropped) / rows
    for mean, total in zip(head.means, totals, strict=True):
        count = float(mean.denominator) if on_cpu else mean.denominator
        is_void = not isinstance(count, Tensor) and (count == 0 or (on_cpu and total == 0))
        factor = 0.0 if is_void else inverse_share * count / total
        _scale(mean.node, factor, call, zero_where=count == 0 if mean.divides else None)
    for node in head.sums:
        _scale(node, inverse_share, call)
    return True


def _terms_of(head: Head, batch: "Batch", rows: float, after_local_pass: bool) -> tuple[str, ...]:
    """Describes the head for the other ranks. Counts are used only if all that have some agree."""
    # A script that takes its samples one by one means a mean over them, whatever each term is over.
    in_turn = batch.had_local_pass and after_local_pass
    # Where the shares are uneven, the ranks' numbers of terms show that by themselves.
    in_one_sum = batch.even and rows > 1 and rows in head.divisors and len(head.means) % rows == 0
    if head.means and (in_turn or in_one_sum):
        return _BY_SAMPLE
    kinds = [type(mean.node).__name__ for mean in head.means]
    return (*kinds, "dropped samples") if head.means or head.sums else ()


def _on_device(counts: list[Tensor | float]) -> Tensor:
    if (device := world.device()).type == "cpu":
        return torch.tensor(list(map(float, counts)), dtype=torch.float64, device=device)
    # A copy from the host would wait for the GPU, which a fill does not.
    on_device = torch.zeros(len(counts), dtype=torch.float64, device=device)
    for place, count in enumerate(counts):
        if isinstance(count, Tensor) or count:
            on_device[place].fill_(count)
    return on_device


def _scale(
    node: Any, factor: Tensor | float, call: BackwardCall, zero_where: Tensor | bool | None = None
) -> None:
    """Multiplies the gradient that enters a term's node, or with `zero_where` that which leaves.

    That is for a division: by a count of 0 it makes NaN, which no factor before it would remove.
    """

    @no_compile
    def scale(gradients: Sequence[Tensor | None], *_: Any) -> Any:
        gradient, *others = gradients
        if gradient is None:
            return None
        scaled = (gradient * factor).to(gradient)
        if zero_where is not None:
            scaled = torch.where(torch.as_tensor(zero_where), 0, scaled)
        return scaled, *others

    if isinstance(factor, Tensor) or not math.isclose(factor, 1, rel_tol=1e-14):
        register = node.register_prehook if zero_where is None else node.register_hook
        call.hooks.enter_context(register(scale))
