"""Gathers the ranks' entries on rank 0, as the plain objects' state dicts, and writes them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpl.comm.confirmation import confirm_transfers
from dpl.errors import DplError
from dpl.train.checkpoint import chunks, encoding, nested, optimizer_state
from dpl.train.checkpoint.file_store import archive, per_rank
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.state import OWN_ENTRY, Snapshot, StateEntry
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.seams import hooks_of
from dpl.train.transfer.collect import collect
from dpl.train.transfer.transfers import Transfers


def write(
    transfers: Transfers, path: Path, snapshot: Snapshot, entries: Sequence[StateEntry]
) -> None:
    """Collective."""
    objects = snapshot.objects
    record: dict[str, Any] = {"version": archive.VERSION, "objects": sorted(objects), "random": []}
    record |= {"local": {}, "on_gpu": [], "plain": []}
    record["optimizers"] = {
        name: optimizer_state.identity_of(each)
        for name, each in objects.items()
        if isinstance(each, Optimizer)
    }
    with transfers.together():
        own = snapshot.generators, *_own_parts(snapshot, entries)
    for rank, (states, parts, on_gpu) in collect(transfers, own):
        record["random"].append(states)
        record["on_gpu"] += on_gpu
        for name, part in parts.items():
            record["local"].setdefault(name, [None] * transfers.size)[rank] = part
    plain = {
        id(leaf)
        for entry in entries
        if entry.beside_shards
        for _, leaf in nested.leaves(entry.value)
        if isinstance(leaf, Tensor) and not is_dtensor(leaf)
    }
    record["on_gpu"] += _on_gpu(snapshot.trees)
    record["plain"] = [keys for keys, leaf in nested.leaves(snapshot.trees) if id(leaf) in plain]
    wholes = whole_states(transfers, snapshot, entries)
    confirm_transfers()

    def write_all() -> None:
        spread = {name: encoding.encoded(wholes[name], name) for name in _spread(snapshot)}
        archive.write(path, {OWN_ENTRY: record, **wholes, **spread})

    transfers.on_first(write_all)


def _own_parts(
    snapshot: Snapshot, entries: Sequence[StateEntry]
) -> tuple[dict[str, Any], list[Keys]]:
    """Returns the parts in host memory, and where the file will hold those that lay on a GPU."""
    own: dict[str, list[StateEntry]] = defaultdict(list)
    for entry in entries:
        if entry.is_own:
            own[entry.place[0]].append(entry)
    parts = {name: per_rank.part_of(snapshot, name, each) for name, each in own.items()}
    on_gpu = [(OWN_ENTRY, "local", name, snapshot.rank, *keys) for name, *keys in _on_gpu(parts)]

    def on_host(_: Keys, leaf: Any) -> Any:
        return encoding.moved(leaf, "cpu") if _is_on_gpu(leaf) else leaf

    return nested.map_leaves(on_host, parts), on_gpu


def _is_on_gpu(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not (leaf.is_cpu or leaf.is_meta)


def _on_gpu(tree: Any) -> Iterator[Keys]:
    return (keys for keys, leaf in nested.leaves(tree) if _is_on_gpu(leaf))


def _spread(snapshot: Snapshot) -> list[str]:
    """Names the objects that gather their state by themselves, in an order that all ranks share."""
    return [name for name, each in sorted(snapshot.objects.items()) if hooks_of(each).gather]


def whole_states(
    transfers: Transfers, snapshot: Snapshot, entries: Sequence[StateEntry]
) -> dict[str, Any]:
    """Collective: gives rank 0 each object's whole state dict, and each whole plain value."""
    joined = _joined_dtensors(transfers, entries)

    def whole(keys: Keys, leaf: Any) -> Any:
        is_member = len(keys) == 2 and keys[0] in snapshot.models
        return joined.get(id(leaf), per_rank.detached(leaf) if is_member else leaf)

    wholes: dict[str, Any] = {} if transfers.rank else nested.map_leaves(whole, snapshot.trees)
    for name in _spread(snapshot):
        gather: Any = hooks_of(snapshot.objects[name]).gather
        wholes[name] = gather()
    return wholes


def _joined_dtensors(transfers: Transfers, entries: Sequence[StateEntry]) -> dict[int, Tensor]:
    """Collective: gives rank 0 a whole tensor for each of its DTensors, by that one's id."""
    found = {
        keys: leaf
        for entry in entries
        for keys, leaf in nested.leaves(entry.value, entry.place)
        if is_dtensor(leaf)
    }
    shardings = chunks.Shardings(transfers.rank)
    sent = []
    with transfers.together():
        for keys, tensor in found.items():
            held = chunks.of(tensor, nested.describe(keys[0], keys[1:])).chunks
            sets, own = shardings.of(tensor)
            if own is not None and sets[own][0] == transfers.rank:
                sent += [(keys, chunk) for chunk in held]
    wholes = {} if transfers.rank else _empty_wholes(found)
    filled: Counter[Keys] = Counter()
    # Ranks outside the meshes of rank 0 hold replicas.
    for rank, theirs in collect(transfers, sent):
        for keys, (offsets, values) in theirs:
            if keys in wholes and any(rank in each for each in shardings.of(found[keys]).sets):
                chunks.within(wholes[keys], offsets, values.shape).copy_(values)
                filled[keys] += values.numel()

    def check() -> None:
        for keys, whole in wholes.items():
            if filled[keys] != whole.numel():
                raise DplError(
                    f"cannot gather {nested.describe(keys[0], keys[1:])}: its shards do not make "
                    "up the whole. torch.distributed and dpl must number the ranks alike"
                )

    transfers.on_first(check)
    return {id(found[keys]): whole for keys, whole in wholes.items()}


def _empty_wholes(tensors: dict[Keys, Any]) -> dict[Keys, Tensor]:
    """Tied weights get one, so that the file holds them once."""
    made: dict[Any, Tensor] = {}
    wholes = {}
    for keys, tensor in tensors.items():
        shard = shard_of(tensor)
        memory = (shard.data_ptr(), shard.stride()) if shard.numel() else id(tensor)
        if (key := (memory, tensor.shape, tensor.dtype, tensor.placements)) not in made:
            made[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        wholes[keys] = made[key]
    return wholes
