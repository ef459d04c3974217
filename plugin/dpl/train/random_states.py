"""Seeds, saves and restores the global generators of torch (on the CPU), Python and NumPy."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")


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


@contextmanager
def private_randomness(seed: int) -> Iterator[None]:
    """Runs a block under generators seeded with `seed`, and leaves the script's own untouched."""
    before = capture()
    seed_all(seed)
    try:
        yield
    finally:
        restore(before)


def with_private_randomness(
    items: Iterator[T], seed: int, generators: Sequence[torch.Generator] = ()
) -> Iterator[T]:
    """Draws `items` under generators seeded with `seed`, and leaves the script's own untouched.

    Any further `generators` are treated likewise, and their own seeds count too.
    """

    def swap(states: tuple[dict[str, Any], list[torch.Tensor]] | None) -> Any:
        before = capture(), [generator.get_state() for generator in generators]
        if states is None:
            for generator in generators:
                generator.manual_seed(derive_seed(seed, generator.initial_seed()))
            seed_all(seed)
        else:
            for generator, state in zip(generators, states[1], strict=True):
                generator.set_state(state)
            restore(states[0])
        return before

    private = None
    while True:
        public = swap(private)
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            private = swap(public)
        yield item
