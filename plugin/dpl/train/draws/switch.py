"""Switches torch's global generators between the script's states and this rank's own.

    before the loop | batch, forward, backward | clipping, step() | logging, next batch ... | after
    shared          | own                      | shared           | own                     | shared

The shared states are as the script has seeded them. The rank's own are derived from those as each
epoch begins. Whichever states are not in use wait here. A group of one rank never switches.
"""

import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.no_compile import no_compile_methods
from dpl.train.draws.seeds import LoaderCount, remember
from dpl.train.random_states import derive_seed, lock, scripts_generator

if TYPE_CHECKING:
    from dpl.train.loader.iteration import Iteration

States = list[Tensor]  # of the CPU's generator, then of this rank's GPU's if it has one
Member = tuple[int, int]  # a rank in a loader's group, and that group's size
_MOST_REPLAYS = 1024


def _gpu_generators() -> list[torch.Generator]:
    gpu = world.engine().gpu if world.is_initialized() else None
    is_cuda = gpu is not None and gpu.device.type == "cuda"
    return [torch.cuda.default_generators[gpu.device.index]] if gpu and is_cuda else []


def _set(generators: list[torch.Generator], states: States) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


def _seed(generators: list[torch.Generator], seed: int) -> list[torch.Generator]:
    return [generator.manual_seed(seed) for generator in generators]


def _checksum(states: States) -> int:
    return zlib.crc32(b"".join(state.numpy().tobytes() for state in states))


def draw(generator: torch.Generator | None = None) -> int:
    """Draws one number, just as torch's DataLoader does when an iteration begins."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


@no_compile_methods
class GeneratorSwitch:
    """There is one, `switch`. It takes a lock, since a prefetcher's thread may end a loop."""

    def __init__(self) -> None:
        self.loader_count = LoaderCount()
        self._is_own = False
        self.begin_session()

    def begin_session(self) -> None:
        if self._is_own:
            self._use(own=False)
        self._of_gpu = _gpu_generators()
        self._loops: weakref.WeakSet[Iteration] = weakref.WeakSet()
        self._member: Member | None = None  # None until a loader has several ranks
        self._waiting: States | None = None  # None while the own states are yet to be derived
        self._own_seed = self._scripts_seed = 0
        self._behind: dict[int, tuple[States, int]] = {}  # the script's, by the own states' seed
        self._wants_own = False
        self._blocks = 0  # open `shared` blocks; inside one, `_wants_own` has no effect
        self._passes = 0  # since the last batch or step
        self.passes_with_draws = 0  # the script has drawn before that many passes of one step
        self._replays: dict[int, States] = {}
        self._after_pass: States | None = None
        self.first_shared_block: int | None = None  # a checksum of the states that it began with

    # The switch itself.

    @property
    def _generators(self) -> list[torch.Generator]:
        return [scripts_generator(), *self._of_gpu]

    def _states(self) -> States:
        with lock:
            return [generator.get_state() for generator in self._generators]

    def _want(self, own: bool) -> None:
        with lock:
            self._wants_own = own
            self._use(own and not self._blocks)

    def _use(self, own: bool) -> None:
        seed = scripts_generator().initial_seed()
        if seed != (self._own_seed if self._is_own else self._scripts_seed):
            self._follow_script(seed)
        if own == self._is_own or self._member is None:
            return
        leaving = self._states()
        if self._waiting is None:
            self._own_seed = derive_seed(_checksum(leaving), *self._member)
            _seed(self._generators, self._own_seed)
        else:
            _set(self._generators, self._waiting)
        if own:
            remember(self._behind, self._own_seed, (leaving, self._scripts_seed))
        self._is_own, self._waiting = own, leaving

    def _follow_script(self, seed: int) -> None:
        """The script has seeded the generators, or has put back states that it had saved."""
        self._is_own = seed in self._behind
        if self._is_own:  # as at the end of torch.random.fork_rng()
            self._own_seed, (self._waiting, self._scripts_seed) = seed, self._behind[seed]
        else:
            self._waiting, self._scripts_seed = None, seed

    def settle(self) -> None:
        """Uses the rank's own states if the script is inside a loop, else the shared ones."""
        self._passes, self._after_pass = 0, None
        if self._member is not None:
            with lock:
                self._want(any(loop.goes_on for loop in list(self._loops)))

    @contextmanager
    def shared(self) -> Iterator[None]:
        self._add_blocks(1)
        try:
            yield
        finally:
            self._add_blocks(-1)

    def _add_blocks(self, number: int) -> None:
        self._blocks = max(0, self._blocks + number)  # init() may have come in between
        self._want(self._wants_own)

    # Loaders.

    @property
    def scripts_seed(self) -> int:
        self._want(self._wants_own)
        return self._scripts_seed

    def begin_epoch(self, generator: torch.Generator | None, is_split: bool) -> int:
        """Draws as torch's loader does, and has the rank's own states derived anew."""
        if is_split and generator is not None:
            self.pass_on_progress()
        with self.shared():
            drawn = draw(generator)
            if is_split and generator is None:
                self._waiting = None
        return drawn

    def join(self, loop: "Iteration") -> None:
        """Notes a loop that the script works in."""
        if loop.member[1] > 1:
            self._loops.add(loop)
            if loop.member != self._member:
                self._want(False)
                self._member, self._waiting = loop.member, None

    def enter(self, loop: "Iteration") -> None:
        """Called whenever the script turns to one of the loop's batches."""
        if loop.member[1] > 1:
            self.join(loop)
            self._passes, self._after_pass = 0, None
            self._want(True)

    def leave(self, loop: "Iteration") -> None:
        """Called where the loop may be over."""
        if loop in self._loops and not loop.goes_on:
            self._loops.discard(loop)
            if self._wants_own:
                self.settle()

    def pass_on_progress(self) -> None:
        """Moves the shared states on if the own ones have moved, as one generator would have.

        This is for a loader with a generator of its own, whose next epoch would else repeat them.
        Inside an outer loop it does nothing, and the own states go on.
        """
        with self.shared():
            if self._waiting is not None and not self._wants_own:
                unused = [torch.Generator(each.device) for each in self._generators]
                as_seeded = [each.get_state() for each in _seed(unused, self._own_seed)]
                if _checksum(as_seeded) != _checksum(self._waiting):
                    draw()
                self._waiting = None

    # Passes and steps.

    def begin_pass(self) -> None:
        """Notices draws between two passes of one step, as for a GAN's real and fake batches.

        Those were for the samples, so in later steps the rank keeps its own states up to here.
        """
        if self._after_pass and _checksum(self._after_pass) != _checksum(self._states()):
            _set(self._generators, self._after_pass)  # the ranks may have drawn different amounts
            self.passes_with_draws = max(self.passes_with_draws, self._passes + 1)
        self._after_pass = None

    def end_pass(self) -> None:
        """Called after a pass that leaves the whole batch's gradients."""
        self._passes += 1
        if self._passes >= self.passes_with_draws:
            self._want(False)
            self._watch_for_draws()

    def _watch_for_draws(self) -> None:
        if self._passes and self._loops and not (self._wants_own or self._blocks):
            self._after_pass = self._states()

    def begin_update(self) -> None:
        self._after_pass = None
        if self._member is not None:
            self._want(False)

    @contextmanager
    def for_stage(self, stage: int) -> Iterator[None]:
        """Gives one stage of a pipeline both kinds of states anew, for the time of one call.

        Outside, a replica's stages must draw alike, since each of them prepares the same batch.
        """
        with self.shared():
            seed = derive_seed(draw(), stage)
            outside, states = dict(vars(self)), self._states()
            try:
                _seed(self._generators, seed)
                self._blocks, self._behind = self._blocks - 1, {}
                self._member = world.rank(), world.size()
                self._want(True)
                yield
            finally:
                _set(self._generators, states)
                vars(self).update(outside)

    # shared_rng().

    def enter_block(self) -> States | None:
        """Returns the states to put back afterwards, if this repeats an earlier block.

        Activation checkpointing restores only the states in use, which are the rank's own. So a
        block draws a ticket from those, by which its repetition finds the shared states of then.
        """
        if self._member is None:
            self._blocks += 1
            return None
        self.begin_pass()
        if self._replays and _torch.current_task() != -1:
            before = torch.get_rng_state()
            if (states := self._replays.get(draw())) is not None:
                outside = self._states()
                _set(self._generators, states)
                return outside
            torch.set_rng_state(before)
        ticket = draw() if self._is_own else None
        self._add_blocks(1)
        states = self._states()
        if ticket is not None:
            remember(self._replays, ticket, states, _MOST_REPLAYS)
        # Only blocks inside a loop are compared. Before the first loop, a rank that has resumed
        # its own states gets this far, while one that has lost them returns above.
        if self.first_shared_block is None and self._loops:
            self.first_shared_block = _checksum(states)
        return None

    def leave_block(self, outside: States | None) -> None:
        if outside is not None:
            return _set(self._generators, outside)
        self._add_blocks(-1)
        self._watch_for_draws()

    # Checkpoints. Call these inside `shared`.

    def saved(self) -> dict[str, Any]:
        own = self._waiting and tuple(state.numpy().tobytes() for state in self._waiting)
        return {
            "loaders": self.loader_count.saved(),
            "passes": self.passes_with_draws,
            "own": own and (own, self._member, self._own_seed),
        }

    def restore(self, saved: dict[str, Any] | None, is_this_ranks: bool) -> None:
        """Older checkpoints have nothing saved."""
        self._behind.clear()
        self._follow_script(scripts_generator().initial_seed())
        if saved is None:
            return
        self.loader_count, self.passes_with_draws = LoaderCount(saved["loaders"]), saved["passes"]
        if saved["own"] and is_this_ranks and len(saved["own"][0]) == len(self._generators):
            own, member, own_seed = saved["own"]
            if not self._wants_own or member == self._member:
                self._waiting = [torch.frombuffer(bytearray(b), dtype=torch.uint8) for b in own]
                self._member, self._own_seed = member, own_seed


switch = GeneratorSwitch()
