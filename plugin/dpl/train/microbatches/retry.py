"""Lets one rank begin its share again, in smaller microbatches, after it has run out of memory.

The other ranks only wait for the end of the pass. If buckets have left by then, the reducer sees
that their gradients have changed since, and reduces those again.
"""

import math
import sys
from collections import Counter

import torch
from torch import Tensor, nn

from dpl import _torch
from dpl.comm import world
from dpl.errors import DplError
from dpl.train.group import training_groups
from dpl.train.loader.shares import Share, padded_sizes
from dpl.train.microbatches.planner import Planner
from dpl.train.replicas.inventory import is_plain, is_writable

# The next limit, as a part of the size that failed. Halving could end up far below what fits.
_SHRINK = 0.75
# A microbatch that cannot be cut gets this many tries, as another process may have held the memory.
_TRIES = 3
# Buffers beyond this are not copied. They are usually constants, such as quantized weights.
_MOST_BUFFER_BYTES = 256 << 20
# torch's allocator for CPUs and CUDA's libraries raise a plain RuntimeError.
_TEXTS = ("can't allocate memory", "std::bad_alloc", "out of memory", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, DplError)
    return is_torchs and any(text in str(error) for text in _TEXTS)


class Rollback:
    """The buffers of all wrapped models, as they were before the share began."""

    def __init__(self) -> None:
        modules: dict[int, nn.Module] = {}
        for group in training_groups():
            for stepper in group.steppers:
                modules |= stepper.replica.inventory.modules
        self._places = [
            (module, name, buffer)
            for module in modules.values()
            for name, buffer in _torch.own_buffers(module).items()
            if not nn.parameter.is_lazy(buffer)
        ]
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._versions: list[tuple[str, Tensor, int]] = []
        held = [(name, b) for _, name, b in self._places if b is not None and _can_change(b)]
        room = _MOST_BUFFER_BYTES
        for name, buffer in sorted(held, key=lambda pair: pair[1].nbytes):
            if (room := room - buffer.nbytes) >= 0:
                self._copies.append((buffer, buffer.detach().clone()))
            else:
                self._versions.append((name, buffer, _torch.version(buffer)))

    @torch.no_grad()
    def restore(self) -> None:
        for name, buffer, version in self._versions:
            if _torch.version(buffer) != version:
                raise _cannot_retry(f"the buffer {name} has changed, and was too large to copy")
        for module, name, buffer in self._places:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
        for buffer, earlier in self._copies:
            if buffer.shape == earlier.shape:
                buffer.copy_(earlier)
            else:
                buffer.data = earlier.clone()


def _can_change(buffer: Tensor) -> bool:
    return is_plain(buffer) and is_writable(buffer) and not buffer.is_inference()


class LimitSearch:
    """Lowers a loader's limit on this rank, after each failure in one batch."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._failures: Counter[int] = Counter()  # of the smallest microbatches, by their starts

    def failed(self, share: Share | None, number: int, communicator: str) -> None:
        """Takes note that this microbatch has run out of memory. Raises if a retry cannot help."""
        if communicator:
            raise _cannot_retry(f"under {communicator}, other ranks take part in each pass")
        if share is None or not share.sizes:
            raise _cannot_retry("its samples are not at hand, as when they cannot be pickled")
        start, size = sum(share.sizes[:number]), share.sizes[number]
        if size > share.multiple_of:
            padded = padded_sizes(share.sizes, share.lengths)[number]
            self._planner.found_limit = min(self._planner.found_limit, int(padded * _SHRINK))
            return
        self._failures[start] += 1
        if self._failures[start] == _TRIES:
            raise torch.OutOfMemoryError(
                f"rank {world.rank()} has run out of memory on {_named(share, start, size)} alone, "
                "so smaller microbatches cannot help. Shorten or leave out such samples, or save "
                "memory with activation checkpointing, autocast or shard=True"
            )

    def announce(self, has_lengths: bool) -> None:
        """Says once for each loader what limit has worked. A right script gets no DplWarning."""
        if self._planner.found_limit < math.inf and not self._planner.has_announced_limit:
            self._planner.has_announced_limit = True
            option = "max_tokens" if has_lengths else "microbatch_size"
            sys.stderr.write(
                f"dpl: rank {world.rank()} ran out of memory, and goes on in smaller microbatches, "
                f"as with {option}={self._planner.found_limit}. No sample was skipped.\n"
            )


def _named(share: Share, start: int, size: int) -> str:
    name = f"sample{'s' * (size > 1)} {', '.join(map(str, share.names[start : start + size]))}"
    if share.lengths is None or not share.own:
        return name
    return f"{name} (of length {share.lengths[start]})"


def _cannot_retry(reason: str) -> DplError:
    return DplError(
        f"rank {world.rank()} has run out of memory in batch.backward(), and cannot retry: "
        f"{reason}. Give the loader a lower microbatch_size or max_tokens, or a smaller batch.",
        [world.rank()],
    )
