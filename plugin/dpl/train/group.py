"""Owns the training state of one group of ranks, and connects its parts by direct calls.

    loaders, set_weight() --> TrainingGroup <-- wrapped optimizers (step.py)
                                    |
                         Reducer (gradients/reducer.py), which runs each backward pass

To follow a step, read this file, gradients/reducer.py and step.py, in that order.
"""

import threading
import weakref
from collections.abc import Callable
from operator import call
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from dpl.comm import world
from dpl.comm.engine.callers import is_foreign
from dpl.comm.world import Group
from dpl.train.records.cut_graphs import CutGraphs
from dpl.train.records.history import CallHistory
from dpl.train.records.models import GroupModels
from dpl.train.records.objections import Objections

if TYPE_CHECKING:  # each of these parts imports its owner
    from dpl.train.balance.balancer import Balancer
    from dpl.train.fsdp.model import FsdpModel
    from dpl.train.gradients.gradient_set import GradientSet
    from dpl.train.gradients.reducer import Reducer
    from dpl.train.loader.tracker import BatchTracker
    from dpl.train.step import Stepper
    from dpl.train.weighting.checks.script_factors import NoteKey, PassFactors


class Weight(NamedTuple):
    """How much a rank's pass counts: the number of samples or tokens behind its loss."""

    own: float
    total: float  # over the ranks of the group; NaN if only a round can tell
    batch: str = ""  # names the loader's whole batch, so that ranks can tell that they share one
    filler: bool = False  # this rank holds no sample of that batch


def share_of(weight: float, total: float, ranks: int) -> float:
    """Returns a rank's fraction of the total weight. Where that is 0, all ranks count alike."""
    return weight / total if total else 1 / ranks


class TrainingGroup:
    """The whole job's object outlasts shutdown(), since its wrapped optimizers do."""

    def __init__(self, group: Group | None) -> None:
        self.group = group
        self.reducer: Reducer | None = None  # from the first wrapped optimizer on
        self._steppers: list[weakref.ref[Stepper]] = []
        self._fsdp_models: list[weakref.ref[FsdpModel]] = []
        self.cut_graphs = CutGraphs()
        self.has_gathered_gradients = False  # in any group; until then no graph is searched for it
        self.models = GroupModels()
        self.is_joined = False  # this rank is inside dpl.join()
        self.trainer = threading.current_thread()  # the last to wrap, step, join or take weight 0
        self.scheduler = world.scheduler_of(group)
        self.begin_session()

    def begin_session(self) -> None:
        """Starts afresh what lasts only from init() to shutdown()."""
        earlier, self.scheduler = self.scheduler, world.scheduler_of(self.group)
        self.scheduler.set_join_hook(earlier.rounds.join_hook)
        self.weight = Weight(1, self.scheduler.size)
        # It has had weight 0 since its last pass or step. A loader may have set another by now.
        self.may_skip_pass = False
        self.tracker: BatchTracker | None = None  # from the first loader on
        self.balancer: Balancer | None = None  # in the loop over a loader with balance=True
        # Small sums that travel in the round that ends a pass, if all ranks have the same names.
        # Each is given a function that adds a tensor up over the ranks, in place.
        self.pass_extras: dict[str, Callable[[Callable[[Tensor], object]], None]] = {}
        self.loss_factors: dict[NoteKey, list[PassFactors]] = {}  # since the last step
        self.history, self.objections = CallHistory(), Objections()
        self.scheduler.set_history(self.history)
        if self.reducer is not None:
            self.reducer.begin_session()

    @property
    def steppers(self) -> list["Stepper"]:
        """The wrapped optimizers that are alive, the oldest first."""
        # A traceback may hold a stepper for longer than the script holds its optimizer.
        alive = filter(None, map(call, self._steppers))
        return [each for each in alive if each.ownership.has_optimizer]

    def add_stepper(self, stepper: "Stepper") -> None:
        self._steppers = list(map(weakref.ref, [*self.steppers, stepper]))

    @property
    def fsdp_models(self) -> list["FsdpModel"]:
        """Likewise, the models under fully_shard."""
        return list(filter(None, map(call, self._fsdp_models)))

    def add_fsdp_model(self, model: "FsdpModel") -> None:
        self._fsdp_models = list(map(weakref.ref, [*self.fsdp_models, model]))

    @property
    def gradient_sets(self) -> list["GradientSet"]:
        return self.reducer.sets.all() if self.reducer else []

    @property
    def share(self) -> float:
        """This rank's fraction of the total weight."""
        return share_of(self.weight.own, self.weight.total, self.scheduler.size)

    def assign(self, weight: Weight) -> None:
        """Sets the weight with no communication. Every rank must give the same total."""
        self.weight = weight
        self.history.note_batch(weight.batch)
        if weight.own == 0:
            self.may_skip_pass = True
            if not is_foreign(thread := threading.current_thread()):
                self.trainer = thread

    def note_caught_up(self) -> None:
        """This rank has made a pass or a step with the others, so only its weight now counts."""
        self.may_skip_pass = self.weight.own == 0


_groups: dict[Group | None, TrainingGroup] = {}


def training_group(group: Group | None) -> TrainingGroup:
    world.scheduler_of(group)  # which raises if the group cannot be used
    if (found := _groups.get(group)) is None:
        _forget_ended_groups()
        found = _groups.setdefault(group, TrainingGroup(group))
    return found


def training_groups() -> list[TrainingGroup]:
    return list(_groups.values())


def all_steppers() -> list["Stepper"]:
    return [stepper for group in training_groups() for stepper in group.steppers]


def begin_session() -> None:
    """Called by init()."""
    if None in _groups:
        _groups[None].begin_session()


def _forget_ended_groups() -> None:
    for each in training_groups():
        if each.group is not None and each.scheduler.broken and not each.gradient_sets:
            del _groups[each.group]
