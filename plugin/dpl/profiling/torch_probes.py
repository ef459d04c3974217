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
from dpl.tracing import Entry, Kind
from dpl_launcher.runtime.accounting.ledger import LOADING, UPDATE, ledger


@cache
def watch_loaders_and_optimizers() -> None:
    """Lasts until the process ends. dpl's loaders read through torch's, so they are timed too."""
    for owner, name in _torch.loader_methods():
        setattr(owner, name, _as_loading(getattr(owner, name)))
    _hook_optimizers(_StepCounter(), ExitStack())


def watch_backward_and_updates() -> ExitStack:
    """Lasts until the result is closed."""
    undo, timer = ExitStack(), _UpdateTimer()
    _hook_optimizers(timer, undo)
    undo.callback(timer.end)
    undo.callback(setattr, tracing, "times_updates", tracing.times_updates)
    tracing.times_updates = True
    # torch has no hooks around these.
    wrapped = [(torch.autograd, "backward", Kind.BACKWARD)]
    wrapped += [(cell, "cell_contents", Kind.CLIPPING) for cell in _torch.clipping_cells()]
    for owner, name, kind in wrapped:
        original = getattr(owner, name)
        setattr(owner, name, tracing.traced(kind)(original))
        undo.callback(setattr, owner, name, original)
    return undo


def _hook_optimizers(hooks: "_StepCounter | _UpdateTimer", undo: ExitStack) -> None:
    undo.enter_context(optimizers.register_optimizer_step_pre_hook(hooks.before))
    undo.enter_context(optimizers.register_optimizer_step_post_hook(hooks.after))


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


class _StepCounter:
    """Several optimizers make one step, so the next step begins when one of them comes again."""

    def __init__(self) -> None:
        self._has_begun = False  # so that a step() which calls another counts once
        self._stepped: set[int] = set()

    @no_compile
    def before(self, *_: Any) -> None:
        self._has_begun = True

    @no_compile
    def after(self, optimizer: Any, *_: Any) -> None:
        if not self._has_begun:
            return
        self._has_begun, stepped, key = False, self._stepped, id(optimizer)
        if key in stepped or not stepped:
            stepped.clear()
            if ledger.count_step():
                # This is the allocator's own count, and does not wait for the GPU.
                ledger.note_usage(
                    torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
                )
        stepped.add(key)


class _UpdateTimer:
    """One optimizer's update may call another's, and one that raises calls no hook afterwards."""

    def __init__(self) -> None:
        self._updating: weakref.ref[Any] | None = None  # the outermost optimizer
        self._under_way = ExitStack()

    @no_compile
    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A sharded update traces itself.
        if optimizer in tracing.self_tracing or (self._updating and self._updating() is not None):
            return
        self.end()
        self._updating = weakref.ref(optimizer)
        with_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        if not with_closure:
            ledger.enter(UPDATE)
            self._under_way.callback(ledger.enter, -UPDATE)
        if log := tracing.log:
            activity = tracing.activity(Kind.STEP if with_closure else Kind.UPDATE)
            log(Entry(tracing.now(), activity))
            self._under_way.callback(lambda: log(Entry(tracing.now(), activity, True)))

    @no_compile
    def after(self, optimizer: Any, *_: Any) -> None:
        if self._updating and self._updating() is optimizer:
            self.end()

    def end(self) -> None:
        self._updating = None
        self._under_way.close()
