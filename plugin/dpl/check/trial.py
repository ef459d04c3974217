"""Runs one trial on all ranks, and finds out what became of it, even if some of them raise."""

import contextlib
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import dpl
from dpl.comm import builders, world
from dpl.comm.engine.operation import Header
from dpl.comm.job import this_job
from dpl.comm.world import USER
from dpl.errors import list_sides

T = TypeVar("T")
Comparison = tuple[str, Tensor, Tensor]  # its name, what dpl gave, and what is right


class Trial(NamedTuple):
    title: str
    backend: str
    on_gpu: bool
    run: Callable[[torch.device], Iterable[Comparison]]


class CannotTry(Exception):
    """Raised on all ranks by a trial that lacks something, through no fault of the installation."""


class TrialResult(NamedTuple):
    status: str
    problem: str = ""


class _Seen(NamedTuple):
    """What one rank has seen of a trial."""

    wrong: str = ""
    error: str = ""
    follows_a_peer: bool = False
    lack: str = ""


def from_all_ranks(value: T) -> list[T]:
    """Collective. The value must be data, as `dpl.messages` has it."""
    return builders.gather_values(world.scheduler_of(None), Header(USER, "check"), value)


def attempt(trial: Trial) -> TrialResult:
    """Collective. dpl is shut down before and after."""
    own = _take_part(trial)
    dpl.init(this_job().network)  # afresh, since the trial may have left the ranks out of step
    try:
        seen: dict[int, _Seen] = dict(enumerate(from_all_ranks(own)))
    finally:
        dpl.shutdown()
    if errors := {rank: each.error for rank, each in seen.items() if each.error}:
        causes = {rank: text for rank, text in errors.items() if not seen[rank].follows_a_peer}
        return TrialResult("FAILED", f"stopped by an error.\n{list_sides(causes or errors)}")
    if wrong := {rank: each.wrong for rank, each in seen.items() if each.wrong}:
        nccl = trial.backend == "nccl"
        remedy = "NCCL_DEBUG=INFO and DPL_BACKEND=mpi" if nccl else "--mpi bundled"
        advice = f"wrong results. Try {remedy}, and please report this."
        return TrialResult("FAILED", f"{advice}\n{list_sides(wrong)}")
    return TrialResult(f"skipped, as {own.lack}" if own.lack else "passed")


def _take_part(trial: Trial) -> _Seen:
    try:
        dpl.init(trial.backend)
        comparisons = list(trial.run(dpl.device() if trial.on_gpu else torch.device("cpu")))
        wrong = [name for name, actual, expected in comparisons if not _close(actual, expected)]
        dpl.shutdown()
        return _Seen(wrong=", ".join(wrong))
    except CannotTry as lack:
        return _Seen(lack=str(lack))
    except Exception as error:
        return _Seen(error=_describe(error), follows_a_peer=isinstance(error, dpl.PeerError))
    finally:
        # This ends the wait of any rank that still expects this one.
        with contextlib.suppress(dpl.DplError):
            dpl.shutdown()


def _describe(error: Exception) -> str:
    if isinstance(error, dpl.DplError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error).strip()} (at {place.filename}:{place.lineno})"


def _close(actual: Tensor, expected: Tensor) -> bool:
    same_shape = actual.shape == expected.shape
    return same_shape and torch.allclose(actual.cpu(), expected, rtol=1e-7, atol=1e-10)
