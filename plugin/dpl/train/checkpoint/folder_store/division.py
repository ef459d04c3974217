"""Decides what this rank writes. Each rank works that out alone, from who takes part."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpl.comm import tensors
from dpl.train.checkpoint import chunks, encoding, nested
from dpl.train.checkpoint.chunks import Chunked, Ranks
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.state import OWN_ENTRY, EntryKind, StateEntry
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.sharding.plan import assign_owners

OUTLINE = OWN_ENTRY, "outline"  # followed by a writer's rank; in a rank's own place, by nothing


class Item(NamedTuple):
    places: dict[str, Keys]  # by key; tied weights have several
    value: Any  # `Chunked`, or a plain leaf
    is_trained: bool = False


class _Leaf(NamedTuple):
    key: str
    place: Keys
    value: Any
    is_trained: bool = False


def own_place(rank: int) -> Keys:
    return OWN_ENTRY, "ranks", str(rank)


def key_of(place: Keys) -> str:
    return ".".join(map(str, place))


def portion_of(entries: Sequence[StateEntry], rank: int, writers: Collection[int]) -> list[Item]:
    """Tensors that several ranks hold are divided among them. The first writes the rest."""
    present, shardings, prefix = set(writers), chunks.Shardings(rank), own_place(rank)
    mine: list[_Leaf] = []
    divided: dict[Ranks, dict[int, list[_Leaf]]] = defaultdict(lambda: defaultdict(list))
    outline, own_outline = [], []
    for entry, leaves in zip(entries, _flattened(entries), strict=True):
        is_first = next((each for each in entry.holders if each in present), None) == rank
        for leaf in leaves:
            if is_dtensor(leaf.value):
                chunks.of(leaf.value, leaf.key)  # which raises on all ranks, not just its writer
                sets, own = shardings.of(leaf.value)
                if own is not None:
                    divided[sets[own]][id(leaf.value)].append(leaf)
                continue
            if entry.is_own:
                mine.append(_Leaf(key_of((*prefix, leaf.key)), prefix + leaf.place, *leaf[2:]))
            # Not all holders need have a plain value.
            is_everywhere = not entry.is_own and entry.kind is not EntryKind.REPLACEABLE
            if is_everywhere and isinstance(leaf.value, Tensor) and chunks.can_chunk(leaf.value):
                divided[entry.holders][id(leaf.value)].append(leaf)
            elif is_first:  # also what is its own, for ranks that have no part of their own
                mine.append(leaf)
        if entry.place[0] == OWN_ENTRY:  # each is one leaf, which is read by its key
            continue
        if is_first:
            outline.append(_outlined(entry, leaves, ()))
        if entry.is_own:
            own_outline.append(_outlined(entry, leaves, prefix))
    for holders, by_tensor in divided.items():
        here = [each for each in holders if each in present]
        tied = sorted(by_tensor.values(), key=lambda names: min(each.key for each in names))
        sizes = [shard_of(names[0].value).nbytes for names in tied]
        for names, owner in zip(tied, assign_owners(sizes, [0] * len(here)), strict=True):
            mine += names if here[owner] == rank else ()
    for place, records in ((*OUTLINE, str(rank)), outline), (prefix + OUTLINE, own_outline):
        mine += [_Leaf(key_of(place), place, records)] if records else ()
    return _items(mine)


def _flattened(entries: Sequence[StateEntry]) -> list[list[_Leaf]]:
    """Gives each leaf torch's key for it, and a number too if another leaf has that key."""
    flat = [
        [
            _Leaf(
                key_of(place),
                place,
                value,
                entry.kind is EntryKind.PARAMETER and _is_trained(value),
            )
            for place, value in _leaves(entry.value, entry.place)
        ]
        for entry in entries
    ]
    uses = Counter(leaf.key for leaves in flat for leaf in leaves)
    clashing = [(each, n) for each in flat for n, leaf in enumerate(each) if uses[leaf.key] > 1]
    for leaves, n in sorted(clashing, key=lambda found: repr(found[0][found[1]].place)):
        uses[key := leaves[n].key] -= 1
        leaves[n] = leaves[n]._replace(key=f"{key}~{uses[key]}" if uses[key] else key)
    return flat


def _is_trained(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _leaves(tree: Any, place: Keys) -> Iterator[tuple[Keys, Any]]:
    """Descends as torch does, and further where it must to reach a tensor."""
    if not _is_branch(tree):
        yield place, tree
    elif isinstance(tree, dict):
        for key, each in tree.items():
            yield from _leaves(each, (*place, key if isinstance(key, str) else repr(key)))
    else:
        for index, each in enumerate(tree):
            yield from _leaves(each, (*place, index))


def _is_branch(tree: Any) -> bool:
    if isinstance(tree, dict) and all(isinstance(key, str) for key in tree):
        return True
    if not (isinstance(tree, dict) or type(tree) in (list, tuple)):
        return False
    if type(tree) is list and any(isinstance(each, dict) for each in tree):
        return True
    return any(isinstance(leaf, Tensor) for _, leaf in nested.leaves(tree))


def _outlined(entry: StateEntry, leaves: Sequence[_Leaf], prefix: Keys) -> tuple[Any, ...]:
    """Keeps all that torch's format does not: the containers, and what kind each tensor is."""
    keys = {id(leaf.value): leaf.key for leaf in leaves}
    found = {}

    def without_tensor(path: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | Chunked):
            return leaf
        key = keys[id(leaf)] if is_dtensor(leaf) else key_of((*prefix, keys[id(leaf)]))
        found[path] = key, {} if isinstance(leaf, Chunked) else _facts_of(leaf, entry)
        return None

    skeleton = nested.map_leaves(without_tensor, entry.value)
    return entry.place, skeleton, found, entry.is_own, entry.needs_same_ranks


def _facts_of(tensor: Tensor, entry: StateEntry) -> dict[str, Any]:
    """Gives the fields of `StoredTensor` that do not have their usual values."""
    if entry.kind is EntryKind.PARAMETER:  # the model has its own
        return {}
    facts: dict[str, Any] = {"on_gpu": not tensor.is_cpu}
    if chunks.can_chunk(tensor) and not is_dtensor(tensor):
        is_permuted = not tensor.is_contiguous() and tensors.is_dense(tensor)
        facts |= {
            "strides": is_permuted and tensor.stride(),
            "is_parameter": isinstance(tensor, nn.Parameter),
            "requires_grad": tensor.requires_grad,
            "attributes": {k: v for k, v in vars(tensor).items() if type(v) in encoding.IMMUTABLE},
            "stays_plain": entry.beside_shards,
        }
    return {name: fact for name, fact in facts.items() if fact}


def _items(leaves: Sequence[_Leaf]) -> list[Item]:
    items: dict[Any, Item] = {}
    for key, place, value, is_trained in leaves:
        if (same := id(value) if isinstance(value, Tensor) else key) not in items:
            if chunks.can_chunk(value):
                value = chunks.of(value, key)
            elif isinstance(value, Tensor):  # staging copies only chunks
                value = encoding.reloaded(value, key)
            items[same] = Item({}, value, is_trained)
        items[same].places[key] = place
    return list(items.values())
