"""Makes up the records of a checkpoint of version 1, which has only torch's flat keys."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.comm import world
from dpl.train.checkpoint import nested
from dpl.train.checkpoint.folder_store.division import key_of, own_place
from dpl.train.checkpoint.folder_store.index import Index, StoredEntry
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.state import OWN_ENTRY
from dpl.train.checkpoint.stored import StoredTensor

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def records(index: Index, targets: Mapping[str, Any], is_own: bool) -> dict[Keys, StoredEntry]:
    """Does as `Index.records`. Only the targets can tell where an entry ends."""
    prefix = own_place(index.rank) if is_own else ()
    listed = (*prefix, OWN_ENTRY, "on_gpu")
    on_gpu = set(index.leaf(listed)) if key_of(listed) in index.places else set()
    trees: dict[Keys, dict[Keys, Any]] = {}
    of_some_rank = set()
    for key, place in index.places.items():
        if is_anyones := place[:2] == (OWN_ENTRY, "ranks"):
            of_some_rank.add(_entry_of(place[3:], targets))
        if place[: len(prefix)] == prefix and is_anyones == is_own:
            if (place := place[len(prefix) :])[0] == OWN_ENTRY:
                continue
            entry = _entry_of(place, targets)
            leaf = index.stored(key, on_gpu=key_of(place) in on_gpu) or _leaf(index, key)
            trees.setdefault(entry, {})[place[len(entry) :]] = leaf
    found = {}
    for place, leaves in trees.items():
        outline, is_anyones = _nested(leaves), place in of_some_rank
        has_stream = isinstance(outline, dict) and "streams" in outline
        can_stand_in = place[0] not in targets or has_stream or place[-1].endswith(_STATISTICS)
        found[place] = StoredEntry(outline, is_anyones, is_anyones and not can_stand_in)
    return found


def _entry_of(place: Keys, targets: Mapping[str, Any]) -> Keys:
    target = targets.get(place[0])
    if isinstance(target, Optimizer):
        return place[: {"state": 3, "later_stages": 4}.get(place[1], 2)]
    return place[: 2 if isinstance(target, nn.Module) else 1]


def _leaf(index: Index, key: str) -> Any:
    def described(_: Keys, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, Tensor)
        return StoredTensor.holding(leaf, on_gpu=not leaf.is_cpu) if is_tensor else leaf

    return nested.map_leaves(described, index.leaf((key,), world.device()))


def _nested(leaves: Mapping[Keys, Any]) -> Any:
    """A number among the keys indexes a list."""
    if () in leaves:
        return leaves[()]
    branches: dict[Any, dict[Keys, Any]] = {}
    for (first, *rest), leaf in leaves.items():
        branches.setdefault(first, {})[tuple(rest)] = leaf
    if all(isinstance(key, int) for key in branches):
        return [_nested(branches[number]) for number in range(len(branches))]
    return {key: _nested(each) for key, each in branches.items()}
