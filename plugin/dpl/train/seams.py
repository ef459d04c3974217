"""Declares what wrapped optimizers and pipelines offer to each other, to checkpoints and to join().

A wrapped optimizer stays the user's own object, so dpl cannot give it a base class. It carries one
attribute instead, its `StateHooks`, which only this module reads and writes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.comm.world import Group

if TYPE_CHECKING:
    from dpl.train.step import Stepper

_ATTRIBUTE = "_dpl_state_hooks"


class StateSlice(NamedTuple):
    """A parameter's optimizer state for its elements `begin` to `end`, in memory order."""

    parameter: Tensor
    begin: int
    end: int
    state: dict[str, Any]


class StateHooks(NamedTuple):
    """Collective calls that save and load an object's state. None: the usual way will do."""

    stepper: "Stepper | None" = None  # of an optimizer that dpl.DistributedOptimizer has wrapped
    # Gives rank 0 what the plain object's `state_dict()` would hold.
    gather: Callable[[], dict[str, Any] | None] | None = None
    # Picks what this rank's `load_state_dict()` takes from what `gather` gave. It reads no tensor.
    select: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    # Cuts a whole `optimizer.state` down to this rank's part. It gives views of the slices' state.
    cut: Callable[[], list[StateSlice]] | None = None


def hooks_of(thing: object) -> StateHooks:
    """Also sees through objects that forward attributes, such as a compiled module."""
    hooks = getattr(thing, _ATTRIBUTE, None)
    return hooks if isinstance(hooks, StateHooks) else StateHooks()


def set_hooks(thing: object, hooks: StateHooks) -> None:
    vars(thing)[_ATTRIBUTE] = hooks


def is_wrapped(optimizer: Optimizer) -> bool:
    """Says whether dpl.DistributedOptimizer has wrapped this very object."""
    return _ATTRIBUTE in vars(optimizer)


def stepper_of(optimizer: Optimizer) -> "Stepper | None":
    return hooks_of(optimizer).stepper if is_wrapped(optimizer) else None


class SplitModel(nn.Module, ABC):
    """A model whose parts lie on different ranks."""

    data_group: Group  # the ranks that hold this same part
    stage_group: Group  # the ranks that together hold one whole model
    microbatches: int  # the most that it cuts a share into

    @property
    def _dpl_state_hooks(self) -> StateHooks:
        # Not stored, since bound methods would put the model in a reference cycle.
        return StateHooks(gather=self._gather_state, select=self._select_state)

    @abstractmethod
    def _gather_state(self) -> dict[str, Any] | None: ...

    @abstractmethod
    def _select_state(self, whole: dict[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def _counted_elsewhere(self) -> Iterable[Tensor]:
        """Lists the parameters whose gradients another rank of `stage_group` adds to the norm."""

    @abstractmethod
    def _tied(self) -> Iterable[tuple[Tensor, tuple[str, ...]]]:
        """Lists this rank's tied weights, each with all its names, the earliest stage's first."""

    @abstractmethod
    def _adopt(self, optimizer: Optimizer, rounds_by_stage: Callable[[], bool]) -> None:
        """Adds the model's own hooks to an optimizer that has just been wrapped.

        `rounds_by_stage` says whether the coming step may round differently on different stages.
        """
