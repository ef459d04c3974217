"""Checks at each step that the replicas have not drifted apart, and names the cause if they have.

Checksums of everything are exact, but on a GPU they make the host wait, so they are due only now
and then. In between, the ranks compare hints that cost next to nothing. Where those differ, the
checksums decide at once: see comparison.py.
"""

from collections.abc import Mapping
from functools import partial
from operator import ne
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpl import _torch
from dpl.comm.engine.call_site import call_site
from dpl.errors import MismatchError, disagreement
from dpl.train import dtensors
from dpl.train.layout_cache import gradients_of
from dpl.train.replicas import checksums
from dpl.train.replicas.comparison import Drift, Gather, compare_replicas, first_given
from dpl.train.replicas.inventory import Named, is_plain
from dpl.train.replicas.replica import Replica

_PERIOD = 64
_PROBED_ELEMENTS = 16
_DRIFTED = "the replicas have drifted apart:"
Options = tuple[tuple[int, str, Any], ...]  # each is a parameter group's index, a key and a value


def is_due(step: int) -> bool:
    """Says whether to check at this step: often at first, since most drift begins at once."""
    return step % _PERIOD == 0 or step & (step - 1) == 0


class Evidence(NamedTuple):
    """What a rank announces of its replica: checksums and all options if `thorough`, else hints."""

    thorough: bool = False
    options: Options = ()
    weights: int | None = None
    gradients: int | None = None


class LastUpdate:
    """Remembers the parameters as the latest update left them, to tell if they were edited since.

    It holds neither the model nor the optimizer, so that it can outlast them.
    """

    def __init__(self, replica: Replica, is_first: bool) -> None:
        self.is_first = is_first  # of the group's ranks
        self.steps = 0
        self.drift_reported = False
        self._revision = -1
        self.note(replica)

    def note(self, replica: Replica) -> None:
        if self._revision != replica.revision:
            self._revision, self.named = replica.revision, replica.named
            self._versioned = [p for p in replica.parameters if not p.is_inference()]
            trained = [p for p in replica.optimized if p.requires_grad and p.is_contiguous()]
            self._probed = trained[0] if trained and self.is_first else None
        self._versions = list(map(_torch.version, self._versioned))
        self._probe = None if self._probed is None else _beginning(self._probed)

    def edits(self) -> int:
        """Hashes which parameters have been changed in place. 0 means none."""
        versions = list(map(_torch.version, self._versioned))
        return 0 if versions == self._versions else hash(tuple(map(ne, versions, self._versions)))

    def holds(self) -> bool:
        """True if the weights are as the update left them.

        An edit through `.data` changes no version, so the first rank also keeps a few values.
        """
        if self._probe is None or self._probed is None:
            return not self.edits()
        now, then = _beginning(self._probed), self._probe
        alike = (now.device, now.dtype) == (then.device, then.dtype) and torch.equal(now, then)
        return alike and not self.edits()


def _beginning(parameter: Tensor) -> Tensor:
    return parameter.data.as_strided((min(parameter.numel(), _PROBED_ELEMENTS),), (1,)).clone()


class DriftCheck:
    """Checks one wrapped optimizer's replica. The methods named `compare` are collective."""

    def __init__(self, replica: Replica, is_first: bool, sharded: bool) -> None:
        self.replica, self._sharded = replica, sharded
        self.last_update = LastUpdate(replica, is_first)
        self._steps_after_edits = 0
        self._edited = self._second_order = False
        # Whether any parameter was on the CPU at the last full check. The hints in between cannot
        # read values on a GPU.
        self._has_cpu_weights = True
        self._excused: set[str] = set()  # frozen parameters that --no-strict has let pass

    @property
    def steps(self) -> int:
        return self.last_update.steps

    def evidence(self, of_weights: bool = False) -> Evidence:
        """With `of_weights` it is thorough, and leaves the gradients out."""
        replica, edits = self.replica, self.last_update.edits()
        self._edited = edits != 0
        self._steps_after_edits += self._edited
        if of_weights or is_due(self.steps) or (self._edited and is_due(self._steps_after_edits)):
            return self._thorough_evidence(of_weights)
        if not self._has_cpu_weights:
            return Evidence(False, self._options(everything=False), edits)
        hint = hash((edits, checksums.of_sample(replica.parameters) or 0))
        # The gather of a sharded step makes the weights equal whatever the gradients were.
        gradients = checksums.of_sample(gradients_of(replica.optimized)) if self._sharded else None
        return Evidence(False, self._options(everything=False), hint, gradients)

    def _thorough_evidence(self, of_weights: bool) -> Evidence:
        self.replica.refuse_unreadable()
        self._has_cpu_weights = any(parameter.is_cpu for parameter in self.replica.parameters)
        gradients = [gradient for _, gradient in self._gradients()]
        self._second_order |= any(gradient.requires_grad for gradient in gradients)
        weights = checksums.of_all([parameter for _, parameter in self._compared()])
        options = self._options(everything=True)
        return Evidence(True, options, weights, None if of_weights else checksums.of_all(gradients))

    def _options(self, everything: bool) -> Options:
        """Lists all options, or just the learning rates, which LR schedulers change."""
        groups = self.replica.optimizer.param_groups
        return tuple(
            (index, key, repr(value.tolist()) if isinstance(value, Tensor) else value)
            for index in self.replica.shared_groups
            for key in (groups[index] if everything else ("lr",))
            if _is_comparable(value := groups[index].get(key), may_wait=everything)
        )

    def _compared(self) -> Named:
        return [each for each in self.replica.named if each[0] not in self._excused]

    def _gradients(self) -> Named:
        """An empty tensor stands for a missing gradient, so that it differs from any other."""
        optimized, named = set(map(id, self.replica.optimized)), []
        for name, parameter in self.replica.named:
            if id(parameter) in optimized:
                gradient = parameter.data.new_empty(0) if parameter.grad is None else parameter.grad
                named.append(
                    (name, gradient.coalesce().values() if gradient.is_sparse else gradient)
                )
        return [each for each in named if is_plain(each[1])]

    def compare(
        self, gather: Gather, announced: Mapping[int, Evidence], when: str, takes_part: bool
    ) -> str | None:
        """Raises if an option or a trained weight differs. For a frozen one it returns the reason.

        `announced` is by global rank.
        """
        if difference := _first_difference({r: each.options for r, each in announced.items()}):
            (index, key), sides = difference
            self.last_update.drift_reported = True
            where = first_given(gather, when if takes_part else None)
            raise disagreement(
                f"{_DRIFTED} option {key!r} of parameter group {index} differs {where}",
                sides,
                "Give a scheduler the same numbers on all ranks, such as dpl.average(loss).",
            )
        if len({(each.thorough, each.weights) for each in announced.values()}) == 1:
            return None
        trained = [each for each in self._compared() if self.replica.is_trained(each[1])]
        if drift := compare_replicas(gather, trained if takes_part else None, when, self._cause):
            raise self._error(drift, f"{_DRIFTED} parameter")
        frozen = [each for each in self._compared() if not self.replica.is_trained(each[1])]
        if not (drift := compare_replicas(gather, frozen if takes_part else None)):
            return None
        self._excused.update(drift.names)
        return (
            f"the frozen parameter {drift.name} differs between the ranks. Change it on all of "
            "them alike or, if it is each rank's own, call "
            f"dpl.local(model, names=[{drift.name!r}])."
        )

    def compare_gradients(self, gather: Gather, when: str, takes_part: bool) -> None:
        gradients = self._gradients() if takes_part else None
        if drift := compare_replicas(gather, gradients, when, lambda _: _LOCAL_TERM):
            raise self._error(drift, "the replicas would have drifted apart: the gradient of")

    def compare_shards(self) -> None:
        """Under hybrid sharding, raises on the ranks that hold replicas of a shard that differs."""
        trained = [each for each in self.replica.inventory.sharded if each[1].requires_grad]
        found = [
            compare_replicas(
                partial(dtensors.gather_values, mesh, dim),
                [each for each in shards if is_plain(each[1])],
                f"before step {self.steps} at {call_site()}",
            )
            for mesh, dim, shards in dtensors.replicated_shards(trained)
        ]
        if drift := next(filter(None, found), None):
            raise self._error(drift, f"{_DRIFTED} the shard of")

    def _error(self, drift: Drift, subject: str) -> MismatchError:
        self.last_update.drift_reported = True
        return drift._replace(advice=drift.advice or _UNKNOWN).error(subject)

    def _cause(self, name: str) -> str:
        """Says why this parameter differs, as far as this rank has evidence."""
        layer = dict(self.replica.model.named_modules()).get(name.rpartition(".")[0])
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            return _MAX_NORM
        if self._second_order:
            return _SECOND_ORDER
        cause = _EDITED if self._edited else ""
        if layer is not None and not type(layer).forward.__module__.startswith("torch."):
            return f"{cause or _UNKNOWN} {_IN_FORWARD.format(type(layer).__name__)}"
        return cause


def _is_comparable(value: Any, may_wait: bool) -> bool:
    """Reading a GPU tensor makes the host wait, which it does anyway where it compares all."""
    if isinstance(value, (int, float, str)):
        return True
    if isinstance(value, tuple):
        return all(isinstance(item, int | float | str) for item in value)
    return isinstance(value, Tensor) and (value.is_cpu or may_wait)


def _first_difference(held: dict[int, Options]) -> tuple[tuple[int, str], dict[int, str]] | None:
    """Finds an option that all ranks list, with other values. `held` is by global rank."""
    if len(set(held.values())) == 1:
        return None
    values = {rank: {(index, key): v for index, key, v in each} for rank, each in held.items()}
    for place in next(iter(values.values())):
        if all(place in each for each in values.values()):
            sides = {rank: repr(each[place]) for rank, each in values.items()}
            if len(set(sides.values())) > 1:
                return place, sides
    return None


_UNKNOWN = (
    "Change weights on all ranks alike, with random numbers from dpl.shared_rng(), or declare what "
    "is one rank's own with dpl.local()."
)
_EDITED = f"The script has changed weights since the last step. {_UNKNOWN}"
_IN_FORWARD = (
    "If {}.forward changes this one from its input, each rank does so from other samples: gather "
    "the input with dpl.allgather first."
)
_MAX_NORM = (
    "With max_norm, the layer's forward rescales just the rows that this rank looks up. Leave "
    "max_norm out, and call weight.data.renorm_(norm_type, 0, max_norm) after each step."
)
_SECOND_ORDER = (
    "The gradients have a graph, from create_graph=True, and torch.autograd.grad through it is "
    "local. Pass its results through dpl.average() before they change any weight."
)
_LOCAL_TERM = (
    "After backward had made it equal, the script changed it by something local, such as a result "
    "of torch.autograd.grad or this rank's own random numbers. Make that a part of the loss, or "
    "pass it through dpl.average() first."
)
