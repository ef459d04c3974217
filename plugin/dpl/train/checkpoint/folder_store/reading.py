"""Builds, from a checkpoint's entries, the state dict that each of this rank's objects takes."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm.warn import refuse
from dpl.train.checkpoint import chunks, generators, nested, optimizer_state
from dpl.train.checkpoint.chunks import Chunk
from dpl.train.checkpoint.folder_store import frozen, version_1
from dpl.train.checkpoint.folder_store.division import own_place
from dpl.train.checkpoint.folder_store.index import Index, StoredEntry
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.optimizer_state import LATER_STAGES, Group
from dpl.train.checkpoint.state import OWN_ENTRY, label_of, state_if_any
from dpl.train.checkpoint.stored import Checkpoint, Saved, StoredTensor
from dpl.train.contents import walk
from dpl.train.replicas.copying import PER_PARAMETER, options_of, parameters_of
from dpl.train.replicas.local import is_local
from dpl.train.transfer.transfers import Transfers

Records = dict[Keys, StoredEntry]  # of one object, by their places without its name


class FolderCheckpoint(Checkpoint):
    def __init__(self, index: Index, targets: Mapping[str, Any]) -> None:
        self.path, self._index = index.path, index
        self._records: dict[str, Records] = defaultdict(dict)
        self._own: set[Keys] = set()  # the places of the entries that this very rank has saved
        is_old = index.manifest.version == 1
        for is_own in False, True:  # so that a rank's own have the last word
            found = version_1.records(index, targets, is_own) if is_old else index.records(is_own)
            for (name, *inside), record in found.items():
                self._records[name][tuple(inside)] = record
            self._own = set(found)
        self.size, self.objects = index.leaf((OWN_ENTRY, "job"))
        self.values = [name for name in self._records if name not in self.objects]
        self._facts = {} if is_old else dict(index.leaf((OWN_ENTRY, "objects")))
        listed = (each for each in index.places.values() if each[:2] == (OWN_ENTRY, "frozen"))
        self._frozen = dict(pair for each in listed for pair in index.leaf(each))
        self._models = {
            name: (each, state_if_any(each) or {})
            for name, each in sorted(targets.items())
            if isinstance(each, nn.Module)
        }

    def refuse_other_frozen(self, transfers: Transfers) -> None:
        """Collective: compares the parameters that were left out with what the script has built."""
        differing = [
            label_of((name, key))
            for name, (_, state) in self._models.items()
            for key, value in state.items()
            if (name, key) in self._frozen and frozen.fingerprint(value) != self._frozen[name, key]
        ]
        if first := transfers.first_given(next(iter(differing), None)):
            refuse(
                f"{self.path} leaves out the frozen parameter {first}, which had other values "
                "then. Build the model from the same weights as the job that saved it.",
                speaks=transfers.rank == 0,
            )

    def generators(self) -> tuple[int, generators.States]:
        index = self._index
        owner = index.rank if index.rank in index.ranks else index.ranks[0]
        return owner, dict(index.leaf((*own_place(owner), OWN_ENTRY, "random")))

    def read(self, wanted: Iterable[tuple[Chunk, StoredTensor]]) -> None:
        self._index.read(wanted)

    def saved(self, name: str, target: Any) -> Saved:
        records = self._records[name]
        needed = (label_of((name, *p)) for p, each in records.items() if each.needs_same_ranks)
        outline = walk.nested({place: record.outline for place, record in records.items()})
        saved = Saved(outline, needs_same_ranks=next(needed, None))
        if isinstance(target, nn.Module):
            own_keys = {place[1] for place in self._own if place[0] == name and place[1:]}
            outline = self._of_model(name, outline, records)
            return saved._replace(outline=outline, own_keys=own_keys)
        if isinstance(target, Optimizer):
            outline = outline if () in records else self._numbered(name, target, outline)
            return saved._replace(outline=outline, optimizer=self._facts.get(name))
        return saved

    def _of_model(self, name: str, saved: dict[str, Any], records: Records) -> dict[str, Any]:
        _, now = self._models[name]
        # What was another rank's own need have no place here.
        surplus = {p[0] for p, each in records.items() if each.is_own and p and p[0] not in now}
        state = OrderedDict(
            (key, each)
            for key, each in saved.items()
            if key not in surplus or (name, key) in self._own
        )
        state.update({key: each for key, each in now.items() if (name, key) in self._frozen})
        metadata = getattr(now, _torch.STATE_DICT_METADATA, {}) | (self._facts.get(name) or {})
        vars(state)[_torch.STATE_DICT_METADATA] = metadata
        return state

    def _numbered(self, name: str, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Numbers the parameters as this rank's optimizer does."""
        names = optimizer_state.names_of(optimizer, self._models, self._index.rank)
        numbers = {names[id(p)]: number for number, p in enumerate(parameters_of(optimizer))}
        stages = [saved, *saved.pop(LATER_STAGES, {}).values()]
        # Options are read at once, since their values decide whether two groups can be one.
        groups = nested.map_leaves(
            self._read, [g for s in stages for g in s.get("param_groups", ())]
        )
        group_of = {member: group for group in groups for member in group["params"]}
        states = saved.get("state", {})
        if optimizer_state.pipeline_of(optimizer) is None:
            own = {p[1] for p, each in self._records[name].items() if each.is_own and p[1:]}
            trained = {member for member in group_of if states.get(member)}
            if surplus := trained.difference(numbers, own):
                raise self.misfit(name, f"the saved one also trained {min(surplus)}")
        states |= dict(_of_first_copies(optimizer, names, states))
        state = {numbers[key]: states[key] for key in numbers if states.get(key, {}) != {}}
        state |= {key: states[key] for key in states if key not in group_of and key not in numbers}
        packed = [
            self._options_for(name, group, names, group_of)
            | {key: group[key] for key in PER_PARAMETER if key in group}
            | {"params": [numbers[names[id(p)]] for p in group["params"]]}
            for group in optimizer.param_groups
        ]
        return {"state": state} | saved | {"state": state, "param_groups": packed}

    def _options_for(
        self, name: str, group: Group, names: Mapping[int, str], group_of: Mapping[str, Group]
    ) -> Group:
        members = [names[id(p)] for p in group["params"] if not is_local(p)]
        if unknown := [member for member in members if member not in group_of]:
            raise self.misfit(name, f"the saved one did not train {unknown[0]}")
        members += [names[id(p)] for p in group["params"] if names[id(p)] in group_of]
        found = {id(group_of[member]): member for member in reversed(members)}
        options = {repr(options_of(group_of[member])): member for member in found.values()}
        if len(options) > 1:
            first, second = sorted(options.values(), key=members.index)[:2]
            raise self.misfit(
                name, f"{first} and {second} were saved in different parameter groups"
            )
        return options_of(group_of[members[0]] if members else group)

    def _read(self, _: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, StoredTensor) or not isinstance(leaf.source, str):
            return leaf
        values = torch.empty(leaf.shape or (), dtype=leaf.dtype, device="cpu")
        self._index.read((chunk, leaf) for chunk in chunks.of(values).chunks)
        return leaf._replace(source=values)


def _of_first_copies(
    optimizer: Optimizer, names: Mapping[int, str], saved: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Gives each tied weight the state of its first copy, as stages may have rounded theirs apart.

    A job whose stages round alike does not copy these weights after a step, so they would drift.
    """
    pipeline = optimizer_state.pipeline_of(optimizer)
    for parameter, tie in pipeline._tied() if pipeline is not None else ():
        own = names.get(id(parameter), "")
        if own in saved:
            prefix = min((own.removesuffix(each) for each in tie), key=len)  # of the whole model
            yield own, saved[next((prefix + each for each in tie if saved.get(prefix + each)), own)]
