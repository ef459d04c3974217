"""Multiplies what one backward call adds to the parameters' gradients, and to no other `.grad`.

The factor is a microbatch's fraction of the rank's share, times the weight of a pass whose
gradients stay local under no_sync(). Scaling the loss instead would scale a backward pass in stages
twice, and would miss a gradient that a `Function` injects.

The gradients that dpl reduces take the factor as a whole (gradients/pending_scale.py). Any other
parameter gets a hook, since a library such as FSDP may take its gradient away during backward.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.gradients.pending_scale import Scalar, is_same
from dpl.train.group import TrainingGroup
from dpl.train.weighting import weights
from dpl.train.weighting.backward_call import BackwardCall, is_parameter

if TYPE_CHECKING:
    from dpl.train.microbatches.loop import MicrobatchLoop


def scale_incoming(owner: TrainingGroup, call: BackwardCall, loop: "MicrobatchLoop | None") -> None:
    """Collective under a `weight_fn`, if the call adds to gradients that stay local."""
    if any(each.weighs_calls for each in owner.gradient_sets):
        for stepper in () if call.is_nested else owner.steppers:
            stepper.follow_parameters()  # which may be new in the model
    elif not (loop and loop.needs_parameters):
        return
    sets = [each for each in owner.gradient_sets if each.ids and each.reduces]
    if loop is None:
        # Each walk ends at the set's first parameter, which is usually next to the loss.
        weighted = (each for each in sets if each.weighs_calls)
        reached = [each for each in weighted if not each.ids.isdisjoint(map(id, call.leaves()))]
        return _scale_sets(owner, call, reached, 1.0)
    leaves = {id(leaf): leaf for leaf, _ in call.accumulating_nodes()}
    steppers = owner.steppers
    outside = set(leaves).difference(*(each.ids for each in sets))
    for key in [key for key in outside if not is_parameter(leaves[key], steppers)]:
        outside.remove(key)
        del leaves[key]
    loop.keep_earlier(leaves)
    reached = [each for each in sets if not each.ids.isdisjoint(leaves)]
    _scale_sets(owner, call, reached, loop.fraction)
    if outside and not is_same(loop.fraction, 1):
        _hook(owner, call, outside, partial(_scale, loop.fraction))


def _scale_sets(
    owner: TrainingGroup, call: BackwardCall, sets: list[GradientSet], fraction: Scalar
) -> None:
    if any(each.weighs_calls for each in sets):
        weights.begin_pass(owner.group, accumulating=True)  # which completes the total
    if sets and owner.reducer and not call.is_nested:
        call.hooks.callback(owner.reducer.apply_pending_scales)
    # All sets look for the script's edits before any is scaled. Gradients of different sets may be
    # slices of one tensor, as after `cat`, and then share its version.
    for gradients, weight in [(each, each.begin_call(call.hooks)) for each in sets]:
        if not gradients.pending.change_to(fraction, weight):
            hook: Callable[..., Any] = partial(_scale, fraction * weight)
            if weight == 0:
                hook = partial(_drop, gradients.enter_task)
            _hook(owner, call, gradients.ids, hook)


def _hook(
    owner: TrainingGroup, call: BackwardCall, ids: set[int], hook: Callable[..., Any]
) -> None:
    """Hooks the parameters with these ids. A nested call may find the outer call's hook there."""
    for leaf, node in call.accumulating_nodes():
        if id(leaf) in ids and owner not in node.metadata:
            node.metadata[owner] = node.register_prehook(hook)
            # This also keeps the node alive, which no graph does if its parameter is a root.
            call.hooks.callback(_unhook, owner, node)


def _unhook(owner: TrainingGroup, node: Any) -> None:
    node.metadata.pop(owner).remove()


@no_compile
def _scale(factor: Scalar, gradients: Sequence[Tensor | None]) -> tuple[Tensor] | None:
    if (gradient := gradients[0]) is None:
        return None
    if isinstance(factor, Tensor):
        return ((gradient * factor).to(gradient),)
    # A mean over no terms is NaN, which no factor would remove.
    return (gradient * factor if factor else torch.zeros_like(gradient),)


@no_compile
def _drop(on_gradient: Callable[[], None], _: Sequence[Tensor | None]) -> tuple[None]:
    """A parameter that only a pass of weight 0 has used must be left without a gradient."""
    on_gradient()  # since autograd runs no later hook for a gradient of None
    return (None,)
