"""Reduces, in step(), the gradients that backward left local."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm.backends.communicator import Communicator
from dpl.errors import MismatchError, name_ranks
from dpl.train import clipping
from dpl.train.gradients.agreement import RankWeight
from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.gradients.reducer import Reducer
from dpl.train.layout_cache import gradients_of
from dpl.train.replicas import checksums
from dpl.train.replicas.drift import is_due

LOCAL = "local"  # the rank holds passes made under no_sync()
EDITED = "edited"  # and the script has changed their gradients
UNREDUCED = "unreduced"  # it holds gradients that no pass has reduced
SHADOWED = "shadowed"  # the latest pass was the other ranks' alone
# One of these for each set that needs work, with the set's number. Empty in an ordinary step.
Owed = tuple[tuple[int, str], ...]


def has_gradients(gradients: GradientSet) -> bool:
    return any(parameter.grad is not None for parameter in gradients.parameters)


def kind_of_local(gradients: GradientSet) -> str:
    accumulation = gradients.accumulation
    is_edited = accumulation.changed_by_script() and not accumulation.discarded_by_script()
    return EDITED if is_edited else LOCAL


def reduce_owed(
    reducer: Reducer,
    comm: Communicator,
    announced: Sequence[tuple[Owed, Sequence[int]]],
    site: str,
    check: "ClippingCheck",
) -> str | None:
    """Runs inside the step's round. Ranks that `announced` lacks have left a join() block.

    Returns a warning, on all ranks or on none.
    """
    ranks_by_kind: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for owed, ranks in announced:
        for number, kind in owed:
            ranks_by_kind[number][kind].update(ranks)
    if culprits := {rank for each in ranks_by_kind.values() for rank in each[EDITED]}:
        raise _edited(sorted(reducer.owner.scheduler.ranks[rank] for rank in culprits), site)
    active = {rank for _, ranks in announced for rank in ranks}
    warning = None
    for number, held in sorted(ranks_by_kind.items()):
        gradients = reducer.sets.by_number[number]
        if held[UNREDUCED]:
            parameters = gradients.parameters if comm.rank in active else []
            warning = check.run(comm, number, parameters) or warning
        if held[LOCAL] or held[UNREDUCED]:
            absent = comm.rank not in (held[LOCAL] or active)
            own = RankWeight(reducer.owner.weight.own, None, absent)
            # No bucket is launched for such gradients, so none is left to deliver.
            gradients.discard_buckets()
            reducer.reduce_uneven(comm, own, [number], {})
            gradients.is_shadowed = False
        else:
            # The script may have changed the gradients, but only where it made the pass.
            gradients.broadcast_from(comm, min(active - held[SHADOWED] or active))
    return warning


def _edited(culprits: list[int], site: str) -> MismatchError:
    return MismatchError(
        f"on {name_ranks(culprits)} the script changed gradients that were still local, between a "
        f"pass under no_sync() and step() at {site}. Clipping or unscaling them there would differ "
        "from one process. Make the last pass before the step outside no_sync().",
        culprits,
    )


class ClippingCheck:
    """Notices that the script normalizes gradients that it has assigned to `p.grad` itself.

    A gradient's version shows that it was changed in place. That alone is no fault: adding and
    scaling do no harm, and autograd itself adds in place for a weight that is used twice. So the
    ranks compare those gradients. They were clipped if different ones have the same norm, on
    several ranks and at two steps running.
    """

    def __init__(self) -> None:
        self._steps: dict[int, int] = defaultdict(int)  # by the number of the gradient set
        self._shared_norms: dict[int, dict[str, float]] = {}  # at each set's last check
        self._warned = False

    def run(self, comm: Communicator, number: int, parameters: list[Tensor]) -> str | None:
        """Returns a warning, on all ranks or on none. It runs inside a matched operation."""
        self._steps[number] += 1
        earlier = self._shared_norms.get(number, {})
        if self._warned or not (earlier or is_due(self._steps[number])):
            return None
        dense = (g for g in gradients_of(parameters) if g is not None and not g.is_sparse)
        edited = [g.detach() for g in dense if g.numel() and _torch.version(g)]
        # By checksum, since ranks that have the same gradients have the same norms anyway.
        by_checksum = dict(comm.compare((checksums.of_all(edited), _norms(edited))))
        shared = self._shared_norms[number] = shared_norms(list(by_checksum.values()))
        kept = [name for name in shared if _are_close(shared[name], earlier.get(name, 0))]
        if not kept:
            return None
        self._warned = True
        return (
            "the script has clipped gradients that were still local: they differ between the "
            f"ranks, but their {kept[0]} is {shared[kept[0]]:.4g} on several, step after step. "
            "They were not made by backward() on hooked parameters, so only step() reduces them, "
            "and the result differs from that of one process. Leave the clipping to "
            "max_grad_norm=, or pass them through dpl.average() first."
        )


def shared_norms(by_rank: Sequence[dict[str, float]]) -> dict[str, float]:
    """Finds each kind of norm whose largest value several ranks have, as clipping leaves it."""
    least = max(2, len(by_rank) // 4)  # among many ranks, a few would agree by chance
    shared = {}
    for name in sorted({name for norms in by_rank for name in norms}):
        values = [norms[name] for norms in by_rank if name in norms]
        largest = max(values)
        if sum(_are_close(value, largest) for value in values) >= least:
            shared[name] = largest
    return shared


def _are_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=3e-5)  # torch's clipping is not exact


def _norms(gradients: list[Tensor]) -> dict[str, float]:
    """Takes the measures that clipping sets to its limit."""
    norms = {f"{p}-norm": clipping.total_norm(gradients, p).item() for p in (1, 2)}
    if real := [gradient for gradient in gradients if not gradient.is_complex()]:
        extremes = torch.stack([torch.stack(g.aminmax()).double().cpu() for g in real])
        if extremes.max() == -extremes.min():
            norms["largest value"] = extremes.max().item()
    return {name: norm for name, norm in norms.items() if 0 < norm < math.inf}
