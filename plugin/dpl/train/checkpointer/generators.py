"""Saves and restores a rank's global random generators, that of its GPU included."""

import zlib
from typing import Any

import numpy as np
import torch

from dpl import _torch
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
    return tuple(_torch.tree_map_only(np.ndarray, np.ndarray.tolist, states).items())


def digests() -> dict[str, int]:
    listed = _torch.tree_map_only(torch.Tensor, torch.Tensor.tolist, as_leaf(capture()))
    return {name: zlib.crc32(repr(state).encode()) for name, state in listed}


def restore(saved: States) -> None:
    """Leaves the generators that `saved` lacks as they are."""
    now = capture()
    random_states.restore(states := now | saved)
    if "cuda" in now:
        torch.cuda.set_rng_state(states["cuda"], world.device())
