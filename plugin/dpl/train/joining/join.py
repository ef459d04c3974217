"""Lets the ranks run loops of different lengths. shadows.py says what a finished rank does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.world import Group
from dpl.errors import DplError
from dpl.train import seams
from dpl.train.group import TrainingGroup, training_group
from dpl.train.joining.shadows import Shadows
from dpl.train.replicas import copying
from dpl.train.step import Stepper


@contextmanager
def join(*objects: Any, group: Group | None = None) -> Iterator[None]:
    """Lets the ranks run training loops of different lengths inside a `with` block.

    Collective. A rank that reaches the end of the block takes part at weight 0 in the others'
    backward passes, `step()`, `set_weight`, `average`, `should_stop` and batch norm, until all
    have finished. The last to finish then broadcasts its parameters, buffers, gradients and
    optimizer state. Blocks cannot be nested, and sharded optimizers are refused.

    Args:
        *objects: Further objects whose state the last rank broadcasts, such as a scheduler or a
            `GradScaler`. Each needs `state_dict()` and `load_state_dict()`.
        group: The optimizer's group. By default, all ranks.

    Returns:
        A context manager.

    Example:
        with dpl.join(scheduler):
            for _ in range(3 + dpl.rank()):
                opt.zero_grad()
                loss_fn(model(x), y).backward()
                opt.step()
                scheduler.step()
    """
    for each in objects:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"join() needs state_dict and load_state_dict of a {type(each).__name__}"
            )
    owner = training_group(group)
    if owner.is_joined:
        raise DplError("join() cannot be nested")
    for stepper in owner.steppers:
        _check_can_join(stepper)
    owner.is_joined, owner.trainer = True, threading.current_thread()
    try:
        yield
        if owner.scheduler.size > 1:
            _finish(owner, objects)
    finally:
        owner.is_joined = False


def _check_can_join(stepper: Stepper) -> None:
    ownership = stepper.ownership
    if stepper.replica.inventory.sharded:
        raise DplError(
            "join() cannot be used with fully_shard, as every rank must make every pass. Use "
            "dpl.DataLoader(split=False), which gives filler to a rank that has run out."
        )
    # If a later optimizer has taken its parameters over, a sharded one is refused only in step().
    if stepper.settings.shard and ownership.gradients is ownership.own_set:
        raise stepper.cannot_join()
    if any(gradients.is_local for gradients in ownership.sets):
        raise DplError("join() cannot begin between passes under no_sync() and their step")


def _finish(owner: TrainingGroup, objects: tuple[Any, ...]) -> None:
    """Shadows the other ranks until all have finished, then copies the last one's state."""

    def compare(comm: Communicator, all_metadata: AllMetadata) -> list[tuple[int, list[Any]]]:
        return comm.compare((shadows.count, list(steppers)))

    scheduler, shadows = owner.scheduler, Shadows(owner, has_finished=True)
    # The optimizers are held, so that none is collected once the ranks have compared theirs.
    held = {each: each.replica.optimizer_if_alive() for each in owner.steppers}
    steppers = {each.channel: each for each, optimizer in held.items() if optimizer is not None}
    header = Header("join", "join", (("objects", tuple(type(o).__name__ for o in objects)),))
    operation = Operation(header, compare)
    operation.advice = (
        "A rank that has finished its join() block takes part in backward, step(), set_weight(), "
        "average(), should_stop() and batch norm. Move other collectives out of the block."
    )
    earlier = scheduler.set_join_hook(shadows)
    try:
        shadowed, alive = zip(*scheduler.run(operation), strict=True)
    finally:
        scheduler.set_join_hook(earlier)
    if not any(shadowed):
        return
    last = shadowed.index(min(shadowed))
    for channel, stepper in steppers.items():
        if all(channel in channels for channels in alive) and not stepper.settings.shard:
            _copy_from(stepper, last)
    # Wrapped optimizers have just been copied, in place.
    others = [each for each in objects if not seams.hooks_of(each).stepper]
    is_last = scheduler.rank == last
    states = [each.state_dict() for each in others] if is_last else None
    for each, state in zip(others, copying.copy_of(scheduler, header, states, last), strict=True):
        if not is_last:
            each.load_state_dict(state)


def _copy_from(stepper: Stepper, root: int) -> None:
    """Collective: gives all ranks the root's model, optimizer state and gradients."""

    def copy_gradients(comm: Communicator, _: object) -> None:
        for gradients in stepper.ownership.sets:
            gradients.broadcast_from(comm, root)

    scheduler, header = stepper.scheduler, Header(stepper.channel, "join")
    stepper.follow_parameters()
    stepper.copy_model(header, root)
    copying.copy_optimizer(scheduler, header, stepper.optimizer, root)
    scheduler.run(Operation(header, copy_gradients))
    stepper.end_update()
