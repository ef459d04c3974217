"""Saves and restores a rank's global random generators, that of its GPU included."""

import zlib
from typing import Any

import numpy as np
import torch

from dpl.comm import world
from dpl.train import random_states

States = dict[str, Any]


def capture() -> States:
    states = random_states.capture()
    if world.device().type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(world.device())
    return states


def as_leaf(states: States) -> tuple[tuple[str, Any], ...]:
    """Returns one value that loads safely, as NumPy's arrays would not."""
    return tuple(_with_lists(states, np.ndarray).items())


def _with_lists(state: Any, kinds: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(each, kinds) for key, each in state.items()}
    return state.tolist() if isinstance(state, kinds) else state


def digests() -> dict[str, int]:
    listed = _with_lists(capture(), np.ndarray | torch.Tensor).items()
    return {name: zlib.crc32(repr(state).encode()) for name, state in listed}


def restore(saved: States) -> None:
    """Leaves the generators that `saved` lacks as they are."""
    now = capture()
    random_states.restore(states := now | saved)
    if "cuda" in now:
        torch.cuda.set_rng_state(states["cuda"], world.device())
