"""Notices replicas that have drifted apart, and names the first thing that differs and its cause.

Checksums of everything are exact, but on a GPU they make the host wait, so they are due only now
and then. In between, the ranks compare hints that cost next to nothing. Where those differ, the
checksums decide at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpl.comm.backends.communicator import Communicator
from dpl.errors import MismatchError, disagreement
from dpl.train import layout_cache
from dpl.train.replicas import checksums
from dpl.train.replicas.inventory import Named, is_plain
from dpl.train.replicas.last_update import LastUpdate
from dpl.train.replicas.replica import Replica

_PERIOD = 64


def is_due(step: int) -> bool:
    """Says whether to check at this step: often at first, since most drift begins at once."""
    return step % _PERIOD == 0 or step & (step - 1) == 0


class Evidence(NamedTuple):
    """What a rank announces of its replica. Each is a checksum if `thorough`, else a hint."""

    thorough: bool = False
    weights: int | None = None
    gradients: int | None = None


class DriftCheck:
    """Checks one replica. Methods that take a communicator run inside a matched operation."""

    def __init__(self, replica: Replica, is_first: bool, sharded: bool) -> None:
        self.replica, self._sharded = replica, sharded
        self.last_update = LastUpdate(replica, is_first)
        self._steps_after_edits = 0
        self._edited = self._second_order = False
        self._excused: set[str] = set()  # frozen parameters that a warning has named

    @property
    def steps(self) -> int:
        return self.last_update.steps

    def evidence(self, of_weights: bool = False) -> Evidence:
        """With `of_weights` it is thorough, and leaves the gradients out."""
        edits = self.last_update.edits()
        self._edited = edits != 0
        self._steps_after_edits += self._edited
        if of_weights or is_due(self.steps) or (self._edited and is_due(self._steps_after_edits)):
            self.replica.refuse_unreadable()
            gradients = [gradient for _, gradient in self._gradients()]
            self._second_order |= any(gradient.requires_grad for gradient in gradients)
            weights = checksums.of_all([parameter for _, parameter in self._compared()])
            return Evidence(True, weights, None if of_weights else checksums.of_all(gradients))
        # The gather of a sharded step makes the weights equal whatever the gradients were.
        hidden = layout_cache.gradients_of(self.replica.optimized) if self._sharded else []
        hint = hash((edits, checksums.of_sample(self.replica.parameters) or 0))
        return Evidence(False, hint, checksums.of_sample(hidden))

    def _compared(self) -> Named:
        return [each for each in self.replica.named if each[0] not in self._excused]

    def _gradients(self) -> Named:
        optimized = set(map(id, self.replica.optimized))
        named = [
            (name, gradient.coalesce().values() if gradient.is_sparse else gradient)
            for name, parameter in self.replica.named
            if id(parameter) in optimized and (gradient := parameter.grad) is not None
        ]
        return [each for each in named if is_plain(each[1])]

    def compare_weights(
        self, comm: Communicator, ranks: Sequence[int], when: str, takes_part: bool
    ) -> str | None:
        """Raises if a trained parameter differs. Returns a warning if only frozen ones do."""
        found = checksums.differences(comm, self._compared() if takes_part else None)
        if not found:
            return None
        own = dict(self.replica.named)
        trained = [name for name in found if name in own and self.replica.is_trained(own[name])]
        if name := agreed(comm, trained[0] if trained else None):
            topic = f"the replicas have drifted apart: parameter {name} differs"
            raise self._error(
                comm, ranks, topic, when, found[name], own.get(name), self._cause(name)
            )
        self._excused.update(found)
        name = next(iter(found))
        return (
            f"the frozen parameter {name} differs between the ranks. Change it on all of them "
            f"alike or, if it is each rank's own, call dpl.local(model, names=[{name!r}])."
        )

    def compare_gradients(
        self, comm: Communicator, ranks: Sequence[int], when: str, takes_part: bool
    ) -> None:
        own = dict(self._gradients())
        # A missing gradient must count as a difference, so the form is left out.
        sums = dict(zip(own, checksums.of_each(list(own.values())), strict=True))
        listed = {name: ("", sums.get(name, 0)) for name, _ in self.replica.named}
        if found := checksums.compare(comm, listed if takes_part else None):
            name = next(iter(found))
            topic = f"the replicas would have drifted apart: the gradient of {name} differs"
            raise self._error(comm, ranks, topic, when, found[name], own.get(name), _LOCAL_TERM)

    def _error(
        self,
        comm: Communicator,
        ranks: Sequence[int],
        topic: str,
        when: str,
        sums: dict[int, int],
        tensor: Tensor | None,
        cause: str,
    ) -> MismatchError:
        self.last_update.drift_reported = True
        norm = (
            0.0
            if tensor is None
            else torch.linalg.vector_norm(tensor.detach().abs().double()).item()
        )
        setting = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
        norms, causes, settings, whens = zip(
            *comm.compare((norm, cause, setting, when)), strict=True
        )
        sides = {ranks[r]: f"norm {norms[r]:.9g}, checksum {sums[r] % (1 << 64):x}" for r in sums}
        advice = next((causes[r] for r in sums if causes[r]), _UNKNOWN)
        if len({settings[r] for r in sums}) > 1:
            advice += _HARDWARE
        # One wording on all ranks, so that the launcher can fold their errors into one.
        return disagreement(f"{topic} {whens[min(sums)]}", sides, advice)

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


def agreed(comm: Communicator, text: str | None) -> str | None:
    """Returns the text of the lowest rank that has one."""
    return next((each for each in comm.compare(text) if each), None)


_UNKNOWN = (
    "Change weights on all ranks alike, with the same random numbers, or declare what is one "
    "rank's own with dpl.local()."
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
_HARDWARE = (
    " These ranks also differ in thread count or processor, which can change the rounding of an "
    "update: set OMP_NUM_THREADS and ATEN_CPU_CAPABILITY alike on all."
)
