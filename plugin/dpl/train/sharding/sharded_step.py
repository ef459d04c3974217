"""Replaces a wrapped optimizer's update by ZeRO-1's, and guards its partial state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpl import _torch, tracing
from dpl.comm import heap
from dpl.comm.engine.operation import Header
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.replacing import replaced
from dpl.train import clipping
from dpl.train.seams import StateSlice
from dpl.train.sharding import optimizers, whole_state
from dpl.train.sharding.shards import Shards, only_whole_tensors
from dpl.train.sharding.slices import SCALAR_STATE
from dpl.train.sharding.state_view import StateView
from dpl.train.step import Stepper
from dpl.train.weighting import closures


class ShardedStep:
    def __init__(self, stepper: Stepper, use_slices: bool) -> None:
        self._stepper, self._use_slices = stepper, use_slices
        self._holds_whole_state = False
        self._view: StateView | None = None
        optimizer = stepper.optimizer
        tracing.self_tracing.add(optimizer)
        self._keep_own_part(optimizer)
        optimizer.register_state_dict_pre_hook(self._refuse_part, prepend=True)
        vars(optimizer).update(__getstate__=_refuse_copy)

    def _keep_own_part(self, optimizer: Optimizer) -> None:
        stepper, scheduler = self._stepper, self._stepper.scheduler
        stepper.replica.follow()
        whole = optimizer.state
        if self._use_slices and (problem := _misfit(optimizer, whole)):
            if self._view is not None:
                vars(optimizer)["state"] = self._view
            raise ValueError(problem)
        had_part, self._view = self._view is not None, None
        self._shards = Shards(scheduler.rank, scheduler.size, self._use_slices, stepper.replica)
        if had_part:
            heap.give_back()  # the old part, before the new one is made
        self._shards.take_state(
            whole if isinstance(whole, defaultdict) else defaultdict(dict, whole)
        )
        self._view = vars(optimizer)["state"] = StateView(self._shards)

    def _follow_state(self, optimizer: Optimizer) -> None:
        if vars(optimizer)["state"] is not self._view:  # the script has put a whole one there
            self._keep_own_part(optimizer)

    def load_state_dict(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Loads a whole state, then keeps this rank's part. A hook would run too early."""
        original(*args, **kwargs)
        self._keep_own_part(self._stepper.optimizer)

    def cut_state(self) -> list[StateSlice]:
        self._follow_state(self._stepper.optimizer)
        return whole_state.own_slices(self._shards)

    def _refuse_part(self, optimizer: Optimizer) -> None:
        if not self._holds_whole_state:
            _refuse_copy()

    def gather_state(self) -> dict[str, Any] | None:
        """Collective: returns the whole state dict on the group's first rank."""
        optimizer, scheduler = self._stepper.optimizer, self._stepper.scheduler
        self._follow_state(optimizer)
        header = Header(self._stepper.channel, "state_dict")
        whole = whole_state.gather(scheduler, header, optimizer, self._shards)
        if scheduler.rank != 0:
            return None
        with replaced(optimizer, state=whole), replaced(self, _holds_whole_state=True):
            return optimizer.state_dict()

    @no_compile
    def step(self, earlier: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Replaces the optimizer's step(), which it gets as `earlier`."""
        optimizer = self._stepper.optimizer
        self._follow_state(optimizer)
        if _torch.is_class_step(earlier, optimizer):
            return self._step(optimizer, *args, **kwargs)
        with self._intercepting(optimizer):
            return self._stepper.step(earlier, *args, **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        """Does without the class's step(), so that a fused kernel can clip as it goes."""
        stepper = self._stepper
        with torch.enable_grad():
            result = (
                closures.ClosureResult() if closure is None else closures.call(stepper, closure)
            )
        gradients, factor = stepper.measure(stepper.agree())
        if factor is not None and _torch.may_have_step_pre_hooks(optimizer):
            clipping.scale_gradients(gradients, factor)
            gradients, factor = [], None
        factor = _unscaling(optimizer, factor)
        _torch.note_step(optimizer)
        stepper.is_stepping = True
        try:
            loss = None if closure is None else closures.whole_batch_loss(stepper, result)
            _torch.with_step_hooks(lambda _: self._update(gradients, factor))(optimizer)
            stepper.round.copy_deferred_buffers()
        finally:
            stepper.end_update()
        return loss

    @contextmanager
    def _intercepting(self, optimizer: Optimizer) -> Iterator[None]:
        """Shards each call of the class's step(), which the script's own wrapper of it makes.

        That call is left the whole tensors. The script's hooks see all parameters, as ever.
        """
        depth = 0  # a subclass's step() may call that of its base

        def before(_: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
            nonlocal depth
            if (depth := depth + 1) > 1:
                return None
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            with torch.enable_grad():
                loss = None if closure is None else closure()
            with torch.no_grad():
                update.enter_context(self._shards.updating(optimizer, _unscaling(optimizer, None)))
            update.enter_context(only_whole_tensors(optimizer, self._shards))
            if closure is None:
                return None
            return (args[0], *args[2:]), kwargs | {"closure": lambda: loss}

        def after(*_: Any) -> None:
            nonlocal depth
            if not (depth := depth - 1):
                with torch.no_grad():
                    update.close()
                    self._gather()

        with (
            ExitStack() as update,
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(after) as handle,
        ):
            _torch.run_first_after_step(optimizer, handle)
            yield

    @tracing.traced(tracing.Kind.STEP)
    @torch.no_grad()
    def _update(self, gradients: clipping.Gradients, factor: Tensor | None) -> None:
        """`gradients` are all of them, as `Stepper.measure` has listed them, or none."""
        optimizer = self._stepper.optimizer
        # On a GPU the fused kernels read this themselves, so that the host need not wait.
        overflow = getattr(optimizer, "found_inf", None)
        if overflow is not None and overflow.is_cpu and overflow.item():
            return
        if gradients and factor is not None and not factor.is_cpu:
            clipping.scale_gradients(gradients, factor)
            factor = None
        self._shards.update(optimizer, factor)
        self._gather()

    def _gather(self) -> None:
        self._stepper.scheduler.run(self._shards.gathering(self._stepper.channel))


def _misfit(optimizer: Optimizer, whole: Mapping[Any, Any]) -> str | None:
    """torch loads state of any shape, but slices of it would belong to other elements."""
    for parameter, state in whole.items():
        for key, value in state.items() if isinstance(parameter, Tensor) else ():
            is_cut = optimizers.is_own_state(optimizer, key) and key not in SCALAR_STATE
            if is_cut and isinstance(value, Tensor) and value.shape != parameter.shape:
                return (
                    f"the optimizer's state has {key!r} in shape {tuple(value.shape)} for a "
                    f"parameter of shape {tuple(parameter.shape)}. Is it another model's?"
                )
    return None


def _unscaling(optimizer: Optimizer, factor: Tensor | None) -> Tensor | None:
    """GradScaler leaves it to a fused optimizer to unscale the gradients."""
    scale: Tensor | None = getattr(optimizer, "grad_scale", None)
    if scale is None:
        return factor
    return (1 if factor is None else factor.to(scale.device)) / scale.reshape(())


def _refuse_copy() -> NoReturn:
    raise DplError(
        "with shard=True this rank holds only a part of the optimizer's state. Call "
        "dpl.save(path, optimizer=optimizer) on all ranks to store the whole, or "
        "dpl.state_dict(optimizer) to get it on rank 0."
    )
