"""Finds the entries that differ between the ranks, so that none is saved from one rank unnoticed.

Each rank sums up its entries as digests. What they show is a pure function of the summaries, which
a save exchanges in one round, and the survivors of a failure through the folder.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.comm.engine.call_site import call_site
from dpl.comm.warn import refuse
from dpl.errors import disagreement
from dpl.train.checkpoint import chunks, nested
from dpl.train.checkpoint.chunks import Ranks
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.optimizer_state import shards_of
from dpl.train.checkpoint.state import EntryKind, Snapshot, StateEntry, label_of
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.gradients import reducer
from dpl.train.replicas import checksums, copying
from dpl.train.replicas.inventory import is_plain
from dpl.train.seams import hooks_of
from dpl.train.transfer.transfers import Transfers

Needs = dict[tuple[Ranks, ...], str]  # names state that is lost unless each set has a survivor


class Subject(NamedTuple):
    """What one digest is of."""

    place: Keys
    holders: Ranks
    kind: EntryKind | None  # None stands for many tensors that cannot be kept for each rank


class Summary(NamedTuple):
    names: tuple[str, ...]
    digests: tuple[tuple[Subject, int | None], ...]  # None for what is declared a rank's own
    own: str | None  # something of this rank's own for which no other rank's could stand in


class Findings(NamedTuple):
    differing: dict[Subject, dict[int, int | None]]  # each with the digests of some ranks
    needs: Needs

    def __or__(self, other: "Findings") -> "Findings":
        """Where both say something, the first one counts."""
        needs = self.needs | other.needs | self.needs  # the first one's come first, too
        return Findings(other.differing | self.differing, needs)

    def applied_to(self, entries: Sequence[StateEntry], rank: int) -> list[StateEntry]:
        """Keeps what differs for each rank, except for parameters, which the first holder saves."""
        kinds = {(each.place, each.holders): each.kind for each in self.differing}
        settled = []
        for entry in entries:
            if entry.is_own or not (kind := kinds.get((entry.place, entry.holders))):
                settled.append(entry)
            elif kind is not EntryKind.PARAMETER:
                settled.append(entry._replace(is_own=True))
            elif rank == entry.holders[0]:
                settled.append(entry._replace(holders=entry.holders[:1]))
        return settled


def verify_replicas(objects: Mapping[str, Any]) -> None:
    """Collective: has each wrapped optimizer check its parameters for drift."""
    for name in sorted(objects):
        if stepper := hooks_of(objects[name]).stepper:
            stepper.round.verify()


def compare(transfers: Transfers, snapshot: Snapshot, entries: Sequence[StateEntry]) -> Findings:
    """Collective."""
    if transfers.size == 1:
        return Findings({}, {})
    return findings_of(transfers.compare(summarize(snapshot, entries)))


def summarize(snapshot: Snapshot, entries: Sequence[StateEntry], thorough: bool = False) -> Summary:
    """Unless `thorough`, it reads only the forms of what a wrapped optimizer has verified."""
    shardings = chunks.Shardings(snapshot.rank)
    parts: dict[Subject, list[tuple[Keys, Any, bool]]] = defaultdict(list)  # is each leaf read?
    declared: dict[Subject, int | None] = {}
    for entry in entries:
        name, reads = entry.place[:1], thorough or not entry.is_verified
        subject = Subject(entry.place, entry.holders, entry.kind)
        if entry.is_own:
            declared[subject] = None
        elif len(entry.holders) == 1:
            continue
        compared = (
            []
            if entry.is_own
            else parts[Subject(name, entry.holders, None) if entry.is_verified else subject]
        )
        for keys, leaf in nested.leaves(entry.value, entry.place):
            is_sharded = is_dtensor(leaf)
            compared.append((keys, leaf, reads and not is_sharded))
            if is_sharded and reads:
                sets, own = shardings.of(leaf)
                if own is not None and len(sets) < snapshot.size:  # so other ranks have it too
                    shard = *name, len(sets), len(sets[own]), own
                    parts[Subject(shard, (), None)].append((keys, leaf, True))
    digests = (declared | _digests(parts)).items()
    own_state = next((label_of(each.place) for each in entries if each.needs_same_ranks), None)
    return Summary(tuple(sorted({*snapshot.trees, *snapshot.objects})), tuple(digests), own_state)


def _digests(parts: Mapping[Subject, list[tuple[Keys, Any, bool]]]) -> dict[Subject, int]:
    """Takes all checksums in one call, since on a GPU each call waits for the device."""
    read = [
        [list(_memory_of(leaf)) if reads else [] for _, leaf, reads in leaves]
        for leaves in parts.values()
    ]
    sums = iter(checksums.of_each([t for leaves in read for each in leaves for t in each]))
    digests = {}
    for (subject, leaves), tensors in zip(parts.items(), read, strict=True):
        lines = [
            f"{keys} {_form_of(leaf)} {list(islice(sums, len(each)))}"
            for (keys, leaf, _), each in zip(leaves, tensors, strict=True)
        ]
        digests[subject] = zlib.crc32(repr(sorted(lines)).encode())  # in any order of the dicts
    return digests


def _memory_of(leaf: Any) -> Iterator[Tensor]:
    if isinstance(leaf, Tensor):
        yield from (part for _, part in copying.plain_parts("", shard_of(leaf)) if is_plain(part))


def _form_of(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        shape = None if leaf.is_nested else tuple(leaf.shape)
        return f"{shape} {leaf.dtype} {leaf.is_cpu} {getattr(leaf, 'placements', '')}"
    if isinstance(leaf, set):  # whose order differs between processes
        return repr(sorted(map(repr, leaf)))
    return repr(getattr(leaf, "__dict__", None) or leaf)  # the default repr has an address


def findings_of(summaries: Mapping[Summary, Sequence[int]]) -> Findings:
    """Takes each distinct summary with the ranks that gave it."""
    needs: Needs = {}
    seen: dict[Subject, dict[int, int | None]] = defaultdict(dict)
    for summary, ranks in summaries.items():
        if summary.own:
            needs[each_of(ranks)] = summary.own
        for subject, digest in summary.digests:
            seen[subject._replace(kind=subject.kind and EntryKind.STATE)][ranks[0]] = digest
    kinds = {
        s[:2]: s.kind for each in summaries for s, digest in each.digests if digest is not None
    }
    expected: dict[tuple[str, Ranks], int] = {}  # how many of the summaries must have it
    differing = {}
    for (place, holders, _), digests in seen.items():
        if (key := (place[0], holders)) not in expected:
            having = (ranks for each, ranks in summaries.items() if place[0] in each.names)
            expected[key] = sum(any(rank in holders for rank in ranks) for ranks in having)
        values = set(digests.values())
        is_everywhere = len(digests) >= expected[key]
        if values == {None} or (len(values) == 1 and is_everywhere):
            continue
        kind = kinds[place, holders]
        if kind is EntryKind.PARAMETER and (None in values or not is_everywhere):
            kind = EntryKind.STATE  # the ranks have different models
        differing[Subject(place, holders, kind)] = digests
        if kind is EntryKind.PARAMETER:
            needs.setdefault((holders[:1],), label_of(place))
        elif kind is EntryKind.STATE:
            needs.setdefault(each_of(holders), label_of(place))
    return Findings(differing, needs)


def needs_of_layout(snapshot: Snapshot, entries: Sequence[StateEntry]) -> Needs:
    """Lists the parts that only some ranks hold: shards, and the stages of a pipeline."""
    needs: Needs = {}
    shardings, everybody = chunks.Shardings(snapshot.rank), range(snapshot.size)
    for (name, *_), value, *_ in entries:
        for _, leaf in nested.leaves(value):
            if is_dtensor(leaf):
                needs.setdefault(shardings.of(leaf).sets, f"a shard of {name!r}")
    for name, each in snapshot.objects.items():
        if (width := len(snapshot.holders_of(each))) < snapshot.size:
            # A stage's replicas are neighbours.
            stages = tuple(everybody[first : first + width] for first in everybody[::width])
            needs.setdefault(stages, f"a stage of {name!r}")
        if isinstance(each, Optimizer) and shards_of(each):
            needs.setdefault(each_of(everybody), f"a shard of {name!r}")
    return needs


def each_of(ranks: Sequence[int]) -> tuple[Ranks, ...]:
    return tuple((rank,) for rank in ranks)


def refuse_drift(transfers: Transfers, snapshot: Snapshot, findings: Findings) -> None:
    """Collective: raises if something differs that cannot be kept for each rank."""
    for (place, _, kind), digests in findings.differing.items():
        if kind is None:
            topic = f"the ranks hold different tensors in {place[0]!r}"
            raise disagreement(topic, _sides(digests), f"Change them on all ranks alike. {_OWN}")
    for (place, holders, kind), digests in findings.differing.items():
        if kind is not EntryKind.PARAMETER:
            continue
        model, is_first = snapshot.models.get(place[0]), transfers.rank == holders[0]
        own = (_advice(model, place[1]), call_site()) if is_first and model is not None else None
        advice, site = transfers.first_given(own) or (_CHANGED, call_site())
        if advice == _DRIFTED:
            topic = (
                f"the replicas have drifted apart: parameter {label_of(place)} differs at {site}"
            )
            raise disagreement(topic, _sides(digests), advice)
        # The model remembers a warning under --no-strict, so that a loop that saves gets it once.
        if model is not None and vars(model).get(_WARNED) != site:
            text = f"parameter {label_of(place)} differs between the ranks, and only rank "
            refuse(f"{text}{holders[0]}'s can be saved. {advice}", speaks=is_first)
            vars(model)[_WARNED] = site
        return


def _sides(digests: Mapping[int, int | None]) -> dict[int, str]:
    return {rank: f"checksum {each or 0:x}" for rank, each in digests.items()}


def _advice(model: nn.Module, key: str) -> str:
    parameter = dict(model.named_parameters(remove_duplicate=False)).get(key)
    if (wrapped := reducer.latest_wrapped_with({id(parameter)})) is None:
        return _UNWRAPPED if parameter is not None and parameter.requires_grad else _CHANGED
    # It is usual for rank 0 alone to load the best or the averaged weights before saving.
    is_trained = parameter is not None and parameter.requires_grad
    return _DRIFTED if is_trained and wrapped.drift.last_update.holds() else _CHANGED


_WARNED = "_dpl_warned_of_saving"
_OWN = "If it is each rank's own, declare that with dpl.local(), and all are saved."
_DRIFTED = f"Change weights on all ranks alike. {_OWN}"
_CHANGED = (
    "The replicas have drifted apart, or the script has changed rank 0's alone: make such a change "
    f"on all ranks. {_OWN}"
)
_UNWRAPPED = f"To train it as one, wrap its optimizer with dpl.DistributedOptimizer. {_OWN}"
