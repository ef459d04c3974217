"""`dpl.first`: lets some ranks run a block before the others.

    those that go first:   meet ── block ── meet ─────────── meet
    the others:            meet ─────────── meet ── block ── meet

A rank waits in a meeting whenever another is in the block, so a collective there cannot match.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Literal

from dpl.comm.engine.operation import BareRound, Header
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.no_compile import no_compile
from dpl.comm.world import USER, engine
from dpl.errors import DplError, MismatchError, PeerError, name_ranks

_LONGEST_REASON = 300
_ADVICE = "The ranks take turns in `with dpl.first():`, so the block can hold no collective."
# Inside a block: the ranks that run it at the same time as this one. A nested block orders those.
_cohort: ContextVar[tuple[int, ...] | None] = ContextVar("cohort", default=None)


@contextmanager
def first(per: Literal["job", "host"] = "job", *, timeout: float = 86400) -> Iterator[None]:
    """Lets one rank run a block before the others do, as for a download or a cache.

    Collective. Every rank runs the block, so the others find what the first has left, and all go on
    together. The block can hold another `first`, but no other collective. If it raises on some
    rank, the others raise `PeerError` rather than enter it or go on, and the job is still usable.

    Args:
        per: With `"job"`, rank 0 goes first, which suits a shared folder. With `"host"`, each
            host's local rank 0 does.
        timeout: The seconds that a rank waits for others to run the block, before it raises
            `StallError`. The stall warning and the stall timeout do not apply to that wait.

    Returns:
        A context manager.

    Example:
        import os

        with dpl.first():
            if not os.path.exists("squares.pt"):
                torch.save(torch.arange(10) ** 2, "squares.pt")
            squares = torch.load("squares.pt")
    """
    if per not in ("job", "host"):
        raise ValueError(f'per must be "job" or "host", not {per!r}')
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
    job, outer = engine().job, _cohort.get()
    cohort = outer or tuple(range(job.size))
    leaders = {0} if per == "job" else set(job.hosts)
    leads = job.rank in leaders
    alike = tuple(rank for rank in cohort if (rank in leaders) == leads)
    # A nested block in which nobody has to wait sends nothing, so a condition may guard it.
    turn = (
        nullcontext() if alike == outer else _in_turn(engine().among(cohort), per, leads, timeout)
    )
    token = _cohort.set(alike)
    try:
        with turn:
            yield
    finally:
        _cohort.reset(token)


@contextmanager
def _in_turn(scheduler: GroupScheduler, per: str, leads: bool, timeout: float) -> Iterator[None]:
    # Under the usual deadlines, so that a rank which is missing is found before a long download.
    scheduler.run(BareRound(Header(USER, "dpl.first", (("per", per),))))
    if not leads:
        _end_turn(scheduler, timeout)
    try:
        yield
    except MismatchError as error:  # of a collective in the block, so the others have got it too
        _advise(error)
        raise
    except Exception as error:
        with suppress(DplError):  # the block's own error says more
            _end_turn(scheduler, timeout, f"{type(error).__name__}: {error}"[:_LONGEST_REASON])
        raise
    _end_turn(scheduler, timeout)
    if leads:
        _end_turn(scheduler, timeout)


@no_compile
def _end_turn(scheduler: GroupScheduler, timeout: float, reason: str | None = None) -> None:
    """Waits until no rank is in the block, and raises if one has given a reason for failing."""
    header = Header(USER, "dpl.first", (("waiting for", "the ranks in the block"),))
    operation = BareRound(header, reason)
    operation.advice, operation.timeout, operation.patient = _ADVICE, timeout, True
    try:
        reasons = scheduler.run(operation)
    except MismatchError as error:
        _advise(error)
        raise
    for text, indices in reasons.items():
        if text is not None:
            ranks = [scheduler.ranks[index] for index in indices]
            raise PeerError(
                f"{name_ranks(ranks)} failed in `with dpl.first():`, with {text}", ranks
            )


def _advise(error: MismatchError) -> None:
    if _ADVICE not in str(error):
        error.args = (f"{error}\n{_ADVICE}",)
