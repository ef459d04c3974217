"""Notes the state after a step, and tells later whether the weights are still those."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import confirmation, cuda, world
from dpl.comm.events import Mark
from dpl.comm.no_compile import no_compile
from dpl.errors import PeerError
from dpl.train.checkpointer.snapshot import Snapshot, tensors_by_reference
from dpl.train.dtensors import shard_of
from dpl.train.replicas import checksums
from dpl.train.replicas.copying import parameters_of
from dpl.train.replicas.local import is_local
from dpl.train.step import stepper_of


class Note:
    """One call of `save_on_failure`."""

    def __init__(self, number: int, objects: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        self.number = number
        self.snapshot = Snapshot(objects, values, lasting=True)
        self.values = {name: self.snapshot.states[name] for name in values}
        self.saved_as: Path | None = None  # by a later `save`
        self._signature = self._sign()
        gpu = world.engine().gpu
        self._device = gpu.device if gpu else None
        self._queued = Mark(cuda.current_stream(gpu.device)) if gpu else None
        self._watchdog, self._world = confirmation.watchdog(), world.scheduler_of(None)
        self._transfers = self._watchdog.started if self._watchdog else 0

    def _sign(self) -> tuple[Any, ...]:
        """The sample shows edits through `.data`, which leave the version as it is."""
        tensors = [each for each in tensors_by_reference(self.snapshot) if not each.is_inference()]
        weights = [each for each in tensors if type(each) is nn.Parameter]
        return *map(id, tensors), *map(_torch.version, tensors), checksums.of_sample(weights)

    def holds(self) -> bool:
        return self._sign() == self._signature

    def first_nan(self) -> str | None:
        """A run that has diverged must not push its good checkpoints out."""
        for name in self.snapshot.models:
            for key, value in self.snapshot.states[name].items():
                is_trained = isinstance(value, nn.Parameter) and value.requires_grad
                if is_trained and shard_of(value).detach().isnan().any():
                    return f"{key} of {name!r}"
        return None

    def await_gpu(self, seconds: float) -> bool:
        """Says whether the GPU has done the step, and all ranks have confirmed its transfers.

        It aborts NCCL before it touches the GPU. A kernel that waits for a lost rank would
        otherwise block the rescue, since CUDA loads a new kernel only once the GPU is idle.
        """
        if (watchdog := self._watchdog) is not None:
            _wait_until(
                lambda: watchdog.confirmed >= self._transfers or self._world.broken, seconds
            )
            watchdog.abort(
                PeerError("NCCL was aborted to save the last step, as the job is ending")
            )
            if watchdog.confirmed < self._transfers:
                return False
        self.prepare_thread()
        return self._queued is None or _wait_until(self._queued.is_passed, seconds)

    def prepare_thread(self) -> None:
        """Gives the thread a stream of its own, as the script's may wait for a lost rank."""
        if self._device is not None and self._queued is not None:
            cuda.prepare_thread(self._device)
            cuda.api.set_stream(stream := cuda.api.Stream(self._device))
            self._queued.precede(stream)


class LastStep:
    """Holds the latest note, from its call until the next update begins."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.calls = 0
        self._objects = objects
        self._note: Note | None = None
        self._is_held = False
        self._changed = threading.Condition()

    def take_note(self, values: Mapping[str, Any]) -> None:
        if not self.calls:
            self._follow_optimizers()
        note = Note(self.calls + 1, self._objects, values)
        with self._changed:
            self.calls, self._note = note.number, note
            self._changed.notify_all()

    def note_save(self, checkpoint: Path) -> None:
        if note := self._note:
            note.saved_as = checkpoint

    def forget(self) -> None:
        """Call before the weights change. During a rescue, it waits for its end."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_held and self._note))
            self._note = None

    @contextlib.contextmanager
    def held(self, may_still_come: Callable[[], bool]) -> Iterator[Note | None]:
        """Yields the note, or the next one if an update is under way, and lets no other begin."""
        try:
            with self._changed:
                self._is_held = True
                while self.calls and self._note is None and may_still_come():
                    self._changed.wait(0.02)
                note = self._note
            yield note
        finally:
            with self._changed:
                self._is_held = False
                self._changed.notify_all()

    def _follow_optimizers(self) -> None:
        reference = weakref.ref(self)

        @no_compile
        def before_update(is_shared: bool, *_: object) -> None:
            # The host runs ahead of NCCL, and would queue the update behind a reduction that may
            # fail. Ranks collect garbage at different times, so this outlasts the Checkpointer.
            if is_shared and world.is_initialized():
                confirmation.confirm_transfers()
            if (alive := reference()) is not None:
                alive.forget()

        for each in self._objects.values():
            if isinstance(each, Optimizer):
                # Only an optimizer of shared parameters is sure to step on all ranks alike.
                is_shared = not (is_local(each) or all(map(is_local, parameters_of(each))))
                hook = partial(before_update, is_shared)
                if stepper := stepper_of(each):  # whose step() may fail before it comes to that
                    stepper.before_update = hook
                else:
                    each.register_step_pre_hook(hook)


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def describe(values: Mapping[str, Any]) -> str:
    """Shows the first few numbers among a note's values, as "step=41, epoch=2"."""
    shown = [
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
        if isinstance(value, int | float)
    ]
    return ", ".join(shown[:3]) or "the last step"
