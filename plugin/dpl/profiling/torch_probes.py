"""Times torch's own part of a step: loading, backward, clipping and the update."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from dpl import _torch, tracing
from dpl.comm.no_compile import no_compile
from dpl.tracing import Activity, Entry, Kind
from dpl_launcher.runtime.accounting.ledger import LOADING, UPDATE, ledger


@cache
def watch_loaders_and_optimizers() -> None:
    """Lasts until the process ends. dpl's loaders read through torch's, so they are timed too."""
    for owner, name in _torch.loader_methods():
        setattr(owner, name, _as_loading(getattr(owner, name)))
    steps = _StepHooks()
    optimizers.register_optimizer_step_pre_hook(steps.before)
    optimizers.register_optimizer_step_post_hook(steps.after)
    tracing.observers.append(steps.before)


def watch_backward_and_clipping() -> ExitStack:
    """Lasts until the result is closed. torch has no hooks around these functions."""
    undo = ExitStack()
    wrapped = [(torch.autograd, "backward", Kind.BACKWARD)]
    wrapped += [(cell, "cell_contents", Kind.CLIPPING) for cell in _torch.clipping_cells()]
    for owner, name, kind in wrapped:
        original = getattr(owner, name)
        setattr(owner, name, tracing.traced(kind)(original))
        undo.callback(setattr, owner, name, original)
    return undo


def _as_loading(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    main_thread = threading.main_thread().ident

    @wraps(method)
    def load(self: Any) -> Any:
        if threading.get_ident() != main_thread:  # a prefetcher, which keeps nobody waiting
            return method(self)
        try:
            ledger.enter(LOADING)
            if not tracing.log:
                return method(self)
            with tracing.span(tracing.activity(Kind.LOADING)):
                return method(self)
        finally:
            ledger.enter(-LOADING)

    return no_compile(load)


class _StepHooks:
    """One optimizer's update may call another's, and one that raises calls no hook afterwards."""

    def __init__(self) -> None:
        self._updating: weakref.ref[Any] | None = None  # the outermost optimizer
        self._change = 0  # that the ledger was given for it
        self._activity: Activity | None = None
        self._stepped: set[int] = set()  # the optimizers that have had their turn in this step

    @no_compile
    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._updating is not None:
            if self._updating() is not None:
                return
            self._end_update()
        self._updating = weakref.ref(optimizer)
        if optimizer in tracing.self_tracing:  # a sharded update
            return
        with_closure = any(map(callable, args[1:])) or any(map(callable, kwargs.values()))
        self._change = 0 if with_closure else UPDATE
        ledger.enter(self._change)
        if log := tracing.log:
            self._activity = tracing.activity(Kind.STEP if with_closure else Kind.UPDATE)
            log(Entry(tracing.now(), self._activity))

    @no_compile
    def after(self, optimizer: Any, *_: Any) -> None:
        if self._updating is None or self._updating() is not optimizer:
            return
        self._end_update()
        # Several optimizers make one step, so the next begins when one of them comes again.
        if id(optimizer) in self._stepped or not self._stepped:
            self._stepped.clear()
            if ledger.count_step():
                # This is the allocator's own count, and does not wait for the GPU.
                ledger.note_usage(
                    torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
                )
        self._stepped.add(id(optimizer))

    def _end_update(self) -> None:
        ledger.enter(-self._change)
        if self._activity and (log := tracing.log):
            log(Entry(tracing.now(), self._activity, True))
        self._updating, self._change, self._activity = None, 0, None
