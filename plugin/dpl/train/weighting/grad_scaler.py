"""Makes a GradScaler work on the ranks as it does in one process."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm.builders import values_if_all_give_one
from dpl.comm.engine.operation import Header
from dpl.comm.no_compile import no_compile
from dpl.train import seams
from dpl.train.gradients import late
from dpl.train.losses import loss_terms


def wrap_methods() -> None:
    GradScaler.scale = _noting_the_factor(GradScaler.scale)  # type: ignore[method-assign]
    for name in "unscale_", "step":
        setattr(GradScaler, name, _reducing_first(getattr(GradScaler, name)))


def _noting_the_factor(plain: Any) -> Any:
    @no_compile
    @wraps(plain)
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = plain(self, outputs)
        for each in _torch.tree_leaves(scaled) if self.is_enabled() else ():
            if isinstance(each, Tensor):
                loss_terms.note_loss_scale(each)
        return scaled

    return scale


def _reducing_first(plain: Callable[..., Any]) -> Any:
    @wraps(plain)
    def method(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self.is_enabled():
            _reduce_local_gradients(optimizer)
        return plain(self, optimizer, *args, **kwargs)

    return method


@no_compile
def _reduce_local_gradients(optimizer: Optimizer) -> None:
    """Reduces what passes under no_sync() have left local, so that all ranks see an overflow.

    The gradients are left to step() if a rank has made no such pass, or has edited its own.
    """
    if (stepper := seams.stepper_of(optimizer)) is None or stepper.reducer.is_in_pass:
        return
    local = [each for each in stepper.ownership.sets if each.is_local and each.syncing]
    if not local or late.EDITED in map(late.kind_of_local, local):
        return
    header = Header(("scaler", stepper.channel), "GradScaler's check for an overflow")
    if len(values_if_all_give_one(stepper.scheduler, header, tuple(s.number for s in local))) == 1:
        with stepper.reducer.one_pass(p for each in local for p in each.parameters):
            pass
