"""Gives all ranks the same outcome of what each does with the folder."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from dpl.comm import builders, world
from dpl.comm.engine.operation import Header
from dpl.errors import DplError, name_ranks
from dpl.train.checkpointer import folder

T = TypeVar("T")


def header_of(kind: str, names: Iterable[str] = ()) -> Header:
    return Header(world.USER, kind, (("names", tuple(sorted(names))),))


def on_all_ranks(header: Header, work: Callable[[], T]) -> list[T]:
    """Collective: returns every rank's result, or raises the lowest rank's error on all."""
    result, failure = None, None
    try:
        result = work()
    except (OSError, DplError, ValueError, TypeError) as error:
        failure = error
    except Exception as error:  # it may not survive pickling
        rank = world.rank()
        failure = DplError(f"{header.kind} failed on rank {rank}: {error!r}", [rank])
        failure.__cause__ = error
        for note in getattr(error, "__notes__", ()):
            failure.add_note(note)
    outcomes = builders.gather_objects(world.scheduler_of(None), header, (result, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_rank_0(header: Header, work: Callable[[], T]) -> T:
    return on_all_ranks(header, work if world.rank() == 0 else lambda: None)[0]  # type: ignore[return-value]


def share_folder(header: Header, path: Path) -> None:
    """Collective: makes the folder, and raises unless all ranks see the same one."""

    def leave_sign() -> str:
        path.mkdir(parents=True, exist_ok=True)
        try:
            (sign := folder.partial_of(path, 0, secrets.token_hex(8))).mkdir()
        except OSError:
            if not (numbers := folder.numbers(path)):
                raise
            sign = folder.path_of(path, numbers[0])  # a full or read-only folder can still be read
        return sign.name

    sign = path / on_rank_0(header, leave_sign)
    try:
        seen = on_all_ranks(header, lambda: os.path.lexists(sign))
    finally:
        if world.rank() == 0 and sign.suffix:
            with contextlib.suppress(OSError):
                sign.rmdir()
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        hosts = ", ".join(dict.fromkeys(world.engine().job.host_names[rank] for rank in blind))
        raise DplError(
            f"a Checkpointer needs one folder that all ranks see, but what rank 0 writes to its "
            f"folder does not show on {name_ranks(blind)} (on {hosts}). Choose a folder on a "
            "shared file system, or use dpl.save(), which needs none",
            blind,
        )
