"""Notes the state after a step, and keeps it until the next step's last update begins."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import confirmation, cuda, world
from dpl.comm.events import Mark
from dpl.comm.no_compile import no_compile
from dpl.errors import PeerError
from dpl.train.checkpoint import chunks, encoding, nested
from dpl.train.checkpoint.chunks import Chunk, Chunked
from dpl.train.checkpoint.state import Snapshot, StateEntry, label_of
from dpl.train.dtensors import shard_of
from dpl.train.replicas import checksums
from dpl.train.replicas.copying import parameters_of
from dpl.train.replicas.local import is_local
from dpl.train.seams import stepper_of


class Note:
    """One call of `save_on_failure`."""

    def __init__(self, number: int, objects: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        self.number, self.label = number, _label_of(values)
        self.snapshot = Snapshot({**objects, **values}, lasting=True)
        self._entries: list[StateEntry] | None = None  # once some are copies
        self._copied: set[str] = set()  # the names of optimizers
        self._copied_parameters: set[int] = set()
        self._signature = self._sign()
        gpu = world.engine().gpu
        self._device = gpu.device if gpu else None
        self._queued = Mark(cuda.current_stream(gpu.device)) if gpu else None
        self._watchdog, self._world = confirmation.watchdog(), world.scheduler_of(None)
        self._transfers = self._watchdog.started if self._watchdog else 0

    def entries(self) -> list[StateEntry]:
        return self.snapshot.entries() if self._entries is None else self._entries

    def _not_copied(self) -> Iterator[Tensor]:
        for name, thing in self.snapshot.objects.items():
            if isinstance(thing, nn.Module):
                held = self.snapshot.trees[name].values()
                yield from (each for each in held if isinstance(each, nn.Parameter))
            elif isinstance(thing, Optimizer) and name not in self._copied:
                yield from parameters_of(thing)
                for state in list(thing.state.values()):
                    values = list(state.values()) if isinstance(state, dict) else [state]
                    yield from (value for value in values if isinstance(value, Tensor))

    def _sign(self) -> tuple[Any, ...]:
        """The sample shows edits through `.data`, which leave the version as it is."""
        copied = self._copied_parameters
        tensors = [t for t in self._not_copied() if id(t) not in copied and not t.is_inference()]
        weights = [each for each in tensors if type(each) is nn.Parameter]
        return *map(id, tensors), *map(_torch.version, tensors), checksums.of_sample(weights)

    def holds(self) -> bool:
        return self._sign() == self._signature

    def outlast_update(self, name: str) -> bool:
        """Copies what this optimizer is about to change. Says whether the note still holds."""
        if name in self._copied:
            return True
        if not self.holds():
            return False
        listed = parameters_of(self.snapshot.objects[name])
        parameters = {id(p): p for p in listed if p.requires_grad or p.grad is not None}

        def copy(_: nested.Keys, leaf: Any) -> Any:
            if isinstance(leaf, Chunked):
                return leaf._replace(chunks=[Chunk(at, t.clone()) for at, t in leaf.chunks])
            return encoding.copy_of(leaf, name) if isinstance(leaf, Tensor) else leaf

        try:
            copies = {key: copy((), parameter) for key, parameter in parameters.items()}
            self._entries = [
                entry._replace(value=nested.map_leaves(copy, entry.value))
                if entry.place[0] == name
                else entry._replace(value=copies.get(id(entry.value), entry.value))
                for entry in self.entries()
            ]
        except (MemoryError, torch.OutOfMemoryError):  # training matters more
            return False
        self._copied.add(name)
        self._copied_parameters.update(parameters)
        self._signature = self._sign()
        self._queued = Mark(cuda.current_stream(self._device)) if self._device else None
        return True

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
    """Holds the latest note.

    A step's last update ends the note, as no rank begins that before all have the gradients. Before
    an earlier update, as a GAN's first, the note copies what that will change.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.calls = 0
        self.is_saved = False  # has save() been called since the last note?
        self._objects = objects
        self._optimizers = {n: each for n, each in objects.items() if isinstance(each, Optimizer)}
        self._note: Note | None = None
        self._updates = 0  # since the last note
        self._updates_in_a_step = len(self._optimizers)  # the most so far
        self._infinite: set[nested.Keys] = set()  # parameters that began so, as a mask may
        self._is_held = False
        self._changed = threading.Condition()

    @property
    def is_in_last_update(self) -> bool:
        """If so, there is no note, but the next one is about to come."""
        return self._note is None and 0 < self._updates <= self._updates_in_a_step

    def take_note(self, values: Mapping[str, Any]) -> Snapshot:
        note = Note(self.calls + 1, self._objects, values)
        if not self.calls:
            found = _not_finite(note.entries())  # so that what cannot be saved shows now, too
            self._infinite = {
                each.place for each in found if not shard_of(each.value).isnan().any()
            }
            for name, optimizer in self._optimizers.items():
                self._follow(name, optimizer)
        with self._changed:
            self.calls, self._note, self.is_saved = note.number, note, False
            self._updates_in_a_step, self._updates = max(self._updates_in_a_step, self._updates), 0
            self._changed.notify_all()
        return note.snapshot

    def first_diverged(self, entries: Sequence[StateEntry]) -> str | None:
        places = (each.place for each in _not_finite(entries))
        return next((label_of(place) for place in places if place not in self._infinite), None)

    def forget(self, unless: Callable[[Note], bool] = lambda _: False) -> None:
        """Call before the weights change. During a rescue, it waits for its end."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_held and self._note))
            if self._note and not unless(self._note):
                self._note = None

    def _before_update(self, name: str) -> None:
        self._updates += 1
        is_last = self._updates >= self._updates_in_a_step
        self.forget(unless=lambda note: not is_last and note.outlast_update(name))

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

    def _follow(self, name: str, optimizer: Optimizer) -> None:
        reference, stepper = weakref.ref(self), stepper_of(optimizer)
        earlier = stepper.before_update if stepper else None  # another Checkpointer's
        # Only an optimizer of shared parameters is sure to step on all ranks alike.
        is_shared = not (is_local(optimizer) or all(map(is_local, parameters_of(optimizer))))

        @no_compile
        def before_update(*_: object) -> None:
            # The host runs ahead of NCCL, and would queue the update behind a reduction that may
            # fail. Ranks collect garbage at different times, so this outlasts the Checkpointer.
            if earlier:
                earlier()
            elif is_shared and world.is_initialized():
                confirmation.confirm_transfers()
            if (alive := reference()) is not None:
                alive._before_update(name)

        if stepper:  # whose step() may fail before it comes to the update
            stepper.before_update = before_update
        else:
            optimizer.register_step_pre_hook(before_update)


def _not_finite(entries: Sequence[StateEntry]) -> Iterator[StateEntry]:
    for entry in entries:
        is_trained = isinstance(entry.value, nn.Parameter) and entry.value.requires_grad
        if is_trained and not chunks.is_finite(entry.value):
            yield entry


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def _label_of(values: Mapping[str, Any]) -> str:
    """Shows the first few numbers among a note's values, as "step=41, epoch=2"."""
    shown = [
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
        if isinstance(value, int | float)
    ]
    return ", ".join(shown[:3]) or "the last step"
