"""`dpl.run`: runs a function on the ranks of a new job."""

from collections.abc import Callable, Mapping
from operator import index
from typing import Any, TypeVar

from dpl import start
from dpl.comm import world
from dpl.errors import DplError
from dpl.launch.call import FunctionCall
from dpl.launch.job import run_on_ranks
from dpl_launcher.runtime import reporting

T = TypeVar("T")


def run(
    function: Callable[..., T],
    *args: Any,
    np: int,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> list[T]:
    """Runs a function on the ranks of a new job, as from a notebook or a test.

    Not collective: call it in a plain process, not in a rank. Each rank is a fresh interpreter in
    which `dpl.init()` has been called. Their output appears as it comes. If one fails, this raises
    a `DplError` with `dpl-run`'s report, which holds that rank's traceback. An interrupt ends the
    job. With remote hosts, or in a scheduler's allocation, the current folder must be shared.

    Args:
        function: What each rank calls. It travels by cloudpickle, with the global variables that
            it uses.
        *args: Its arguments, of which each rank gets a copy. For keywords, use `functools.partial`.
        np: The number of ranks.
        env: Variables to set in the ranks, beside those that they inherit.
        **options: Those of `dpl-run`, such as `hosts="a:4,b:4"`, `stall_timeout=600` or `cpu=True`.

    Returns:
        What the function returned on each rank, in rank order.

    Example:
        ranks = dpl.run(lambda offset: offset + dpl.rank(), 10, np=2)
        assert ranks == [10, 11]
    """
    if not callable(function):
        raise TypeError(f"dpl.run needs a function, not a {type(function).__name__}")
    if index(np) < 1:
        raise ValueError(f"np must be at least 1, not {np}")
    if reporting.supervised() or (world.is_initialized() and world.size() > 1):
        raise DplError(
            "dpl.run starts a job, but this process is a rank of one already. Start the script "
            'with plain `python`, and call dpl.run under `if __name__ == "__main__":`'
        )
    flags = {"np": index(np), "x": dict(env or {}), "stdin": "none", **options}
    return run_on_ranks(FunctionCall(_as_a_rank, (function, *args), {}), flags)


def _as_a_rank(function: Callable[..., T], *args: Any) -> T:
    start.init()
    return function(*args)
