"""Turns the states of a rank's random generators into a checkpoint's plain values, and back.

Arrays are kept as bytes. `weights_only` unpickles in Python, so lists or tensors for each of a
thousand ranks would take seconds.
"""

import zlib
from typing import Any

import numpy as np
import torch

from dpl.comm import world
from dpl.train import random_states
from dpl.train.draws.switch import switch

States = dict[str, Any]
Digests = dict[str, int]


def capture() -> States:
    """The script's generators, and under "draws" the rank's own. Older files lack that key."""
    with switch.shared():
        return _scripts() | {"draws": switch.saved()}


def _scripts() -> States:
    states = random_states.capture()
    if world.device().type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(world.device())
    version, words, gaussian = states["python"]
    states["python"] = version, np.array(words, dtype=np.uint32), gaussian
    return {name: _packed(state) for name, state in states.items()}


def digests() -> Digests:
    with switch.shared():
        return {name: zlib.crc32(repr(state).encode()) for name, state in _scripts().items()}


def restore(saved: States, only_if_now: Digests | None = None) -> None:
    """With `only_if_now`, it restores just the generators that are in that state."""
    with switch.shared():
        _restore_scripts({name: saved[name] for name in saved if name != "draws"}, only_if_now)
        switch.restore(saved.get("draws"), is_this_ranks=only_if_now is None)


def _restore_scripts(saved: States, only_if_now: Digests | None) -> None:
    now = _scripts()
    if only_if_now is not None:
        alike = dict(digests().items() & only_if_now.items())
        saved = {name: state for name, state in saved.items() if name in alike}
    states = {name: _unpacked(state) for name, state in (now | saved).items()}
    for name in {"torch", "cuda"} & set(states):
        states[name] = torch.tensor(states[name], dtype=torch.uint8, device="cpu")
    version, words, gaussian = states["python"]
    random_states.restore(states | {"python": (version, tuple(words), gaussian)})
    if "cuda" in now:
        torch.cuda.set_rng_state(states["cuda"], world.device())


def _packed(state: Any) -> Any:
    if isinstance(state, np.ndarray | torch.Tensor):
        array = state.numpy() if isinstance(state, torch.Tensor) else state
        return {"dtype": array.dtype.str, "bytes": array.tobytes()}
    if isinstance(state, dict):
        return {key: _packed(value) for key, value in state.items()}
    return tuple(map(_packed, state)) if isinstance(state, tuple) else state


def _unpacked(state: Any) -> Any:
    """Gives arrays as lists, which is how versions 1 and 2 of the format hold them."""
    if isinstance(state, dict) and "bytes" in state:
        return np.frombuffer(state["bytes"], state["dtype"]).tolist()
    if isinstance(state, dict):
        return {key: _unpacked(value) for key, value in state.items()}
    return tuple(map(_unpacked, state)) if isinstance(state, tuple) else state
