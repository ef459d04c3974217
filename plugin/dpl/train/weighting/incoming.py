"""Multiplies what one backward call adds to the parameters' gradients, and to no other `.grad`.

The factor is a microbatch's fraction of the rank's share, times the weight of a pass whose
gradients stay local under no_sync(). Scaling the loss instead would scale a backward pass in stages
twice, and would miss a gradient that a `Function` injects.

A wrapped model's gradients take the factor as a whole (gradients/pending_scale.py). Any other
parameter gets a hook, since a library such as FSDP may take its gradient away during backward.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dpl.comm.no_compile import no_compile
from dpl.train.gradients.pending_scale import Factor
from dpl.train.group import TrainingGroup
from dpl.train.weighting import weights
from dpl.train.weighting.backward_call import BackwardCall, is_parameter

if TYPE_CHECKING:
    from dpl.train.microbatches.loop import MicrobatchLoop


def scale_incoming(owner: TrainingGroup, call: BackwardCall, loop: "MicrobatchLoop | None") -> None:
    """Collective under a `weight_fn`, if the call adds to gradients that stay local."""
    is_weighted = any(each.weighs_calls for each in owner.gradient_sets)
    if not (is_weighted or (loop and loop.needs_parameters)):
        return
    if is_weighted and owner.reducer and not call.is_nested:
        for stepper in owner.steppers:
            stepper.follow_parameters()  # which may be new in the model
        call.hooks.callback(owner.reducer.end_call)
    reached, fraction = call.accumulating_nodes(), 1.0 if loop is None else loop.fraction
    if loop:
        loop.keep_earlier(reached)
    for gradients in owner.gradient_sets:
        if gradients.reduces and not gradients.ids.isdisjoint(reached):
            if gradients.weighs_calls:
                weights.begin_pass(owner.group, accumulating=True)  # which completes the total
            weight = gradients.begin_call(call.hooks)
            if not gradients.pending.change_to(fraction, weight):
                own = (reached[key][1] for key in gradients.ids & reached.keys())
                dropping = partial(_drop, gradients.enter_task)
                _hook(owner, call, own, partial(_scale, fraction * weight) if weight else dropping)
            reached = {key: reached[key] for key in reached.keys() - gradients.ids}
    if loop and reached:
        if loop.pending.change_to(fraction):
            reached = {key: reached[key] for key in reached.keys() - loop.wrapped_ids}
        steppers = owner.steppers
        others = (node for leaf, node in reached.values() if is_parameter(leaf, steppers))
        if isinstance(fraction, Tensor) or fraction != 1:
            _hook(owner, call, others, partial(_scale, fraction))


def _hook(
    owner: TrainingGroup, call: BackwardCall, nodes: Iterable[Any], hook: Callable[..., Any]
) -> None:
    """A nested call may reach a node that has its hook from the outer call."""
    for node in nodes:
        if owner not in node.metadata:
            node.metadata[owner] = handle = node.register_prehook(hook)
            call.hooks.callback(handle.remove)
            call.hooks.callback(node.metadata.pop, owner)


@no_compile
def _scale(factor: Factor, gradients: Sequence[Tensor | None]) -> tuple[Tensor] | None:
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
