"""Tells a script that trains with an optimizer whose gradients nothing reduces.

The script may reduce them by hand, so only a comparison of the ranks' weights can tell. Such a
step() need not be collective, so the comparison goes where all ranks are sure to come:

| The optimizer steps                    | Its weights are compared                      |
|----------------------------------------|-----------------------------------------------|
| Beside a wrapped one                   | In the round of the wrapped optimizer's step  |
| On the batches of a dpl.DataLoader     | In its own step, as all ranks have each batch |
| On a model that was wrapped earlier    | At the end of the job                         |
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dpl.comm import world
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.no_compile import no_compile
from dpl.comm.warn import refuse
from dpl.train import seams
from dpl.train.group import all_steppers, training_group, training_groups
from dpl.train.replicas import copying
from dpl.train.replicas.comparison import Gather, compare_replicas, over
from dpl.train.replicas.drift import is_due
from dpl.train.replicas.inventory import Named, is_plain
from dpl.train.replicas.local import is_local
from dpl.train.replicas.outside_step import Trained, compare_at_exit

_REMEDY = (
    "Wrap it with dpl.DistributedOptimizer(optimizer, model). If each rank is meant to train its "
    "own, declare that with dpl.local(model)."
)


@dataclass
class Steps:
    """What an optimizer that is not wrapped has done."""

    site: str
    batch: str  # of its first step
    wrapped_steps: int  # that all wrapped optimizers had made, at its latest step
    count: int = 1  # further steps on the first batch do not count
    warned: bool = False


class Key(NamedTuple):
    """Names such an optimizer alike on all ranks."""

    kind: str
    site: str
    shapes: int


def watch() -> None:
    """Called by init()."""
    if world.size() > 1:
        _register_hook()


@cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


@no_compile
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Beside a process group, torch may divide the parameters among the ranks.
    if seams.is_wrapped(optimizer) or not world.is_initialized() or _has_process_group():
        return
    everyone = training_group(None)
    batch = everyone.weight.batch
    if (steps := everyone.models.unwrapped.get(optimizer)) is None:
        steps = everyone.models.unwrapped[optimizer] = Steps(call_site(), batch, _wrapped_steps())
        return _compare_at_exit_if_wrapped_earlier(optimizer, steps)
    if steps.count == 1 and batch and batch == steps.batch:
        return  # it may optimize something of this batch's own, such as an adversarial input
    steps.count += 1
    if batch and steps.batch:
        earlier, steps.wrapped_steps = steps.wrapped_steps, _wrapped_steps()
        is_alone = earlier == steps.wrapped_steps
        if is_alone and is_due(steps.count) and (key := _key(optimizer, steps)):
            _compare_now(key)


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _wrapped_steps() -> int:
    return sum(stepper.drift.steps for stepper in all_steppers() if len(stepper.ranks) > 1)


def _compare_now(key: Key) -> None:
    scheduler = world.scheduler_of(None)

    def run(comm: Communicator, announced: Any) -> str | None:
        return compare(over(comm, scheduler.ranks), [(each,) for each in announced], True)

    operation = Operation(Header("unwrapped", "step of an unwrapped optimizer"), run, key)
    operation.advice = f"It trains on one rank's share of each batch. {_REMEDY}"
    if warning := scheduler.run(operation):
        refuse(warning, speaks=scheduler.rank == 0)


def _compare_at_exit_if_wrapped_earlier(optimizer: Optimizer, steps: Steps) -> None:
    parameters = copying.parameters_of(optimizer)
    if any(map(_sets_with, parameters)) and (key := _key(optimizer, steps)):
        trained = partial(_trained, steps, _unreduced(parameters))
        ranks, advice = world.scheduler_of(None).ranks, f"This {key.kind} is not wrapped. {_REMEDY}"
        compare_at_exit(optimizer, ranks, key, trained, steps.site, advice)


def _trained(steps: Steps, parameters: list[Tensor]) -> Trained | None:
    shared = [parameter for parameter in parameters if not is_local(parameter)]
    return None if steps.warned else Trained(steps.count, _numbered(shared))


def _unreduced(parameters: list[Tensor]) -> list[Tensor]:
    if _has_process_group():
        return []
    return [
        parameter
        for parameter in parameters
        if isinstance(parameter, nn.Parameter) and is_plain(parameter) and not is_local(parameter)
        if not any(gradients.reduces for gradients in _sets_with(parameter))
    ]


def _sets_with(parameter: Tensor) -> list[Any]:
    """Lists the gradient sets, of any group, that hold this parameter."""
    sets = (each for group in training_groups() for each in group.gradient_sets)
    return [each for each in sets if id(parameter) in each.ids]


def _numbered(parameters: list[Tensor]) -> Named:
    return [(f"number {index}", parameter) for index, parameter in enumerate(parameters)]


def _key(optimizer: Optimizer, steps: Steps) -> Key | None:
    """Returns None if the optimizer has nothing to compare, or has been named already."""
    if steps.warned or seams.is_wrapped(optimizer):
        return None
    shapes = [tuple(p.shape) for p in _unreduced(copying.parameters_of(optimizer))]
    kind = type(optimizer).__name__
    return Key(kind, steps.site, zlib.crc32(repr(shapes).encode())) if shapes else None


def _training() -> dict[Key, tuple[Optimizer, Steps]]:
    """Finds the optimizers that have made more than one step, and have something to compare."""
    return {
        key: (optimizer, steps)
        for optimizer, steps in list(training_group(None).models.unwrapped.items())
        if steps.count > 1 and (key := _key(optimizer, steps))
    }


def keys() -> tuple[Key, ...]:
    return tuple(_training())


def compare(gather: Gather, announced: Sequence[tuple[Key, ...]], takes_part: bool) -> str | None:
    """Collective: objects if all ranks train one set of parameters, to other values."""
    for key in sorted(set(announced[0]).intersection(*announced)):
        optimizer, steps = _training().get(key, (None, None))
        named = None
        if optimizer is not None and takes_part:
            named = _numbered(_unreduced(copying.parameters_of(optimizer)))
        if compare_replicas(gather, named):
            if steps is not None:
                steps.warned = True
            return (
                f"the {key.kind} that steps at {key.site} is not wrapped, and its parameters "
                f"differ between the ranks. {_REMEDY}"
            )
    return None
