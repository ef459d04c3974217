"""Seeds, saves and restores the global generators of torch (on the CPU), Python and NumPy."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
lock = threading.RLock()  # held while the generators change hands
_stand_in: torch.Generator | None = None


def derive_seed(*parts: int | str) -> int:
    """Hashes `parts` to 32 bits, which is all that NumPy takes and that torch uses."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_all(seed: int) -> None:
    # The three are Mersenne Twisters: with one seed they would draw the same numbers.
    torch.default_generator.manual_seed(derive_seed(seed, "torch"))
    random.seed(derive_seed(seed, "python"))
    np.random.seed(derive_seed(seed, "numpy"))


def capture() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }


def restore(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])


def scripts_generator() -> torch.Generator:
    """Returns torch's global generator, or its stand-in while a prefetcher's thread has that."""
    return _stand_in or torch.default_generator


@contextmanager
def _borrowed() -> Iterator[None]:
    """Gives the script its generators back after the block, with any switch that it has made."""
    global _stand_in
    with lock:
        before = capture()
        if lends := _stand_in is None and threading.current_thread() is not threading.main_thread():
            _stand_in = torch.Generator("cpu").set_state(before["torch"])
    try:
        yield
    finally:
        with lock:
            if lends:
                before["torch"], _stand_in = scripts_generator().get_state(), None
            restore(before)


@contextmanager
def private_randomness(seed: int) -> Iterator[None]:
    """Runs a block under generators seeded with `seed`, and leaves the script's own untouched."""
    with _borrowed():
        seed_all(seed)
        yield


def with_private_randomness(
    items: Iterator[T], seed: int, generators: Sequence[torch.Generator] = ()
) -> Iterator[T]:
    """Draws `items` under generators seeded with `seed`, and leaves the script's own untouched.

    Any further `generators` are treated likewise, and their own seeds count too.
    """

    def swap(states: list[torch.Tensor]) -> list[torch.Tensor]:
        before = [generator.get_state() for generator in generators]
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return before

    seeds = [(each.device, derive_seed(seed, each.initial_seed())) for each in generators]
    further = [torch.Generator(device).manual_seed(own).get_state() for device, own in seeds]
    private = None
    while True:
        with _borrowed():
            seed_all(seed) if private is None else restore(private)
            public = swap(further)
            try:
                item = next(items)
            except StopIteration:
                return
            finally:
                private, further = capture(), swap(public)
        yield item
