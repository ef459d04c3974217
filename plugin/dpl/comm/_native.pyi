# Built from csrc. A stream is a list of addresses and a list of lengths; all sizes are in bytes.
from collections.abc import Callable
from typing import NewType

Segment = NewType("Segment", object)

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def squared_norms(type: int, addresses: list[int], lengths: list[int], /) -> list[float]: ...
def checksums(addresses: list[int], lengths: list[int], /) -> list[int]: ...
def scale(
    type: int, addresses: list[int], lengths: list[int], factor: float, divisor: float, out: int, /
) -> None: ...
def combine(type: int, op: int, source: int, source_and_out: int, length: int, /) -> None: ...
def pack(addresses: list[int], lengths: list[int], begin: int, end: int, flat: int, /) -> None: ...
def unpack(
    addresses: list[int], lengths: list[int], begin: int, end: int, flat: int, /
) -> None: ...
def segment_bytes(size: int, stage_bytes: int, /) -> int: ...
def attach(
    fd: int, rank: int, size: int, stage_bytes: int, crowded: bool, check: Callable[[], None], /
) -> Segment: ...
def mark_background_thread() -> None: ...
def agree(segment: Segment, digest: int, /) -> bool: ...
def agree_and_allreduce(
    segment: Segment,
    digest: int,
    address: int,
    length: int,
    type: int,
    op: int,
    weight: float,
    divisor: float,
    want_norm: bool,
    /,
) -> bool: ...
def allreduce(
    segment: Segment,
    addresses: list[int],
    lengths: list[int],
    type: int,
    op: int,
    weight: float,
    divisor: float,
    want_norm: bool,
    /,
) -> float: ...
def reduce_scatter(
    segment: Segment,
    addresses: list[int],
    lengths: list[int],
    begins: list[int],
    ends: list[int],
    type: int,
    op: int,
    weight: float,
    divisor: float,
    want_norm: bool,
    out: int,
    /,
) -> None: ...
def allgather(
    segment: Segment,
    addresses: list[int],
    lengths: list[int],
    begins: list[int],
    ends: list[int],
    /,
) -> None: ...
def news_count(segment: Segment, /) -> int: ...
def announce_news(segment: Segment, /) -> None: ...
def await_news(segment: Segment, seen: int, seconds: float, /) -> None: ...
