"""The errors that dpl raises when ranks cannot go on together, and its warning."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


class DplError(RuntimeError):
    """The base of the errors that dpl raises when the ranks cannot go on together.

    A bad argument raises `TypeError` or `ValueError` instead.

    Args:
        message: What went wrong.
        ranks: The global ranks at fault. The attribute `ranks` holds them as a tuple, which is
            empty where they are not known.

    Example:
        try:
            dpl.barrier()
        except dpl.DplError as error:
            print("at fault:", error.ranks)
            raise
    """

    __module__ = "dpl"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class MismatchError(DplError):
    """Raised when the ranks disagree on a call, or their replicas have drifted apart.

    The call has failed on all its ranks, and the job is still usable.

    Example:
        try:
            dpl.allreduce(torch.ones(dpl.rank() + 1))
        except dpl.MismatchError as error:
            print(error)  # each rank's shape and line
    """

    __module__ = "dpl"


class PeerError(DplError):
    """Raised when a rank that the call needs has died, ended or been interrupted.

    The call's group is unusable afterwards.

    Example:
        try:
            dpl.barrier()
        except dpl.PeerError as error:
            sys.exit(f"lost ranks {error.ranks}")
    """

    __module__ = "dpl"


class StallError(DplError):
    """Raised when a rank has not come, or a transfer has not ended, within the stall timeout.

    The call's group is unusable afterwards. `dpl-run --stall-timeout` sets the time.

    Example:
        try:
            dpl.barrier()
        except dpl.StallError as error:
            sys.exit(f"gave up on ranks {error.ranks}")
    """

    __module__ = "dpl"


class DplWarning(UserWarning):
    """Warns of what is slow or wasteful. One rank gives it, once, and it names the line.

    Under `dpl-run --strict` or `DPL_STRICT=1` it is a `DplError` instead. Under `--no-strict` or
    `DPL_STRICT=0` it also stands in for the errors about a result that a script may mean.

    Example:
        import warnings

        warnings.filterwarnings("ignore", "all ranks compute the same", dpl.DplWarning)
    """

    __module__ = "dpl"


def name_ranks(ranks: Iterable[int]) -> str:
    """Formats ranks as 'rank 3' or 'ranks 0, 2-7'."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def group_by_value(votes: Iterable[tuple[int, T]]) -> dict[T, list[int]]:
    """Groups ranks by the value that each gave."""
    grouped: dict[T, list[int]] = {}
    for rank, value in votes:
        grouped.setdefault(value, []).append(rank)
    return grouped


def list_sides(sides: Mapping[int, str]) -> str:
    """Formats one line for each distinct text, with the global ranks that it is about."""
    grouped = group_by_value(sorted(sides.items()))
    return "\n".join(f"  {name_ranks(ranks)}: {text}" for text, ranks in grouped.items())


def disagreement(topic: str, sides: Mapping[int, str], advice: str = "") -> MismatchError:
    """Builds the error that shows what each global rank holds, and blames the minority."""
    message = f"{topic}:\n{list_sides(sides)}\n{advice}".rstrip()
    return MismatchError(message, outvoted(group_by_value(sides.items()).values()))


def outvoted(sides: Iterable[Iterable[int]]) -> list[int]:
    """Lists the ranks outside the majority. In a tie, the side of the lowest rank is right."""
    ordered = sorted((sorted(side) for side in sides), key=lambda side: (-len(side), side))
    return sorted(rank for side in ordered[1:] for rank in side)
