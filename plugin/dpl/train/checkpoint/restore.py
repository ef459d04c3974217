"""Restores objects from a checkpoint of either store, in little more memory than they keep.

Nothing is changed until all ranks know that their models and optimizers fit. Where only an object's
own `load_state_dict` can tell, it goes first, and gets its earlier state back if any refuses.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.comm.warn import refuse
from dpl.errors import DplError
from dpl.train.checkpoint import encoding, generators, nested
from dpl.train.checkpoint.placement import Placement
from dpl.train.checkpoint.restore_model import ModelLoading
from dpl.train.checkpoint.restore_optimizer import OptimizerLoading
from dpl.train.checkpoint.state import state_if_any
from dpl.train.checkpoint.stored import Checkpoint, Saved
from dpl.train.dtensors import is_dtensor
from dpl.train.transfer.transfers import Transfers


def restore(
    transfers: Transfers, checkpoint: Checkpoint, targets: Mapping[str, Any]
) -> dict[str, Any]:
    """Collective: restores the targets and the generators, and returns the plain values."""
    held = sorted([*checkpoint.objects, *checkpoint.values])
    if missing := [name for name in sorted(targets) if name not in held]:
        raise DplError(f"{checkpoint.path} has no entry {missing[0]!r}; it holds {held}")
    saved: dict[str, Saved] = {}
    loadings: dict[str, _Loading] = {}
    # Models first, since a difference there explains those in their optimizers.
    names = sorted({*targets, *checkpoint.values})
    for name in sorted(names, key=lambda name: not isinstance(targets.get(name), nn.Module)):
        with transfers.together():
            saved[name] = checkpoint.saved(name, targets.get(name))
            if name in targets:
                loadings[name] = _loading_of(targets[name], saved[name])
                if problem := loadings[name].misfit():
                    raise checkpoint.misfit(name, problem)
    own = tuple(name for name, each in loadings.items() if not each.is_known_to_fit)
    unsure = set[str]().union(*transfers.compare(own))
    _refuse_other_ranks(transfers, checkpoint, saved)
    seeded = transfers.compare(tuple(generators.digests().items()))
    placement = Placement(transfers, checkpoint)

    def load(name: str) -> None:
        try:
            loadings[name].load(placement)
        except Exception as error:
            error.add_note(f"This happened while restoring {name!r} from {checkpoint.path}.")
            raise

    with ExitStack() as undo:
        for name in sorted(unsure):
            undo.enter_context(_undone_on_failure(targets[name]))
            load(name)
    for name in loadings:
        if name not in unsure:
            load(name)
    with placement.stage():
        plain = {name: saved[name].outline for name in checkpoint.values if name not in targets}
        values = nested.map_leaves(lambda _, leaf: placement.whole(leaf), plain)
    # A rank without generators of its own follows another where the script seeds the two alike.
    owner, states = checkpoint.generators()
    other = owner if owner < transfers.size else (transfers.rank - 1) % transfers.size
    theirs: Any = next(digests for digests, ranks in seeded.items() if other in ranks)
    generators.restore(states, None if owner == transfers.rank else dict(theirs))
    return {name: encoding.decoded(value) for name, value in values.items()}


def _loading_of(target: Any, saved: Saved) -> "_Loading":
    if isinstance(target, nn.Module):
        return ModelLoading(target, saved)
    if isinstance(target, Optimizer):
        return OptimizerLoading(target, saved)
    return _ObjectLoading(target, saved)


class _ObjectLoading:
    is_known_to_fit = False

    def __init__(self, target: Any, saved: Saved) -> None:
        self._target, self._state = target, saved.outline

    def misfit(self) -> str | None:
        return None

    def load(self, placement: Placement) -> None:
        with placement.stage():
            state = self._placed(placement)
        with placement.stage():
            self._target.load_state_dict(encoding.decoded(state))

    def _placed(self, placement: Placement) -> Any:
        now = dict(nested.leaves(state_if_any(self._target)))
        return nested.map_leaves(
            lambda keys, leaf: placement.in_place_of(now.get(keys), leaf), self._state
        )


_Loading = ModelLoading | OptimizerLoading | _ObjectLoading


@contextmanager
def _undone_on_failure(target: Any) -> Iterator[None]:
    """Keeps a copy of the target's state, in host memory where that is possible."""
    now = state_if_any(target)
    devices = {keys: leaf.device for keys, leaf in nested.leaves(now) if _has_values(leaf)}

    def copy(keys: nested.Keys, leaf: Any) -> Any:
        if keys not in devices:
            return leaf
        return leaf.detach().to(leaf.device if is_dtensor(leaf) else "cpu", copy=True)

    def move_back(keys: nested.Keys, leaf: Any) -> Any:
        return leaf.to(devices[keys]) if keys in devices else leaf

    earlier, now = nested.map_leaves(copy, now), None
    try:
        yield
    except Exception:
        if earlier is not None:
            with suppress(Exception):  # the first error says more
                target.load_state_dict(nested.map_leaves(move_back, earlier))
        raise


def _has_values(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not (leaf.is_meta or nn.parameter.is_lazy(leaf))


def _refuse_other_ranks(
    transfers: Transfers, checkpoint: Checkpoint, saved: Mapping[str, Saved]
) -> None:
    then, now = checkpoint.size, transfers.size
    own = next(filter(None, (each.needs_same_ranks for each in saved.values())), None)
    if then != now and (what := transfers.first_given(own)):
        fate = "new ranks get rank 0's" if now > then else "that of the other ranks is left out"
        refuse(
            f"{checkpoint.path} keeps {what} for each of {then} ranks, but this job has {now}. "
            f"To resume exactly, start {then} ranks. Under dpl-run --no-strict, {fate}.",
            speaks=transfers.rank == 0,
        )
