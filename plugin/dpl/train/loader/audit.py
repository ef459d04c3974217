"""Compares the ranks' datasets, and how often each rank has read a loader without training.

Iterating never communicates, so this is a round of its own in `step()` or `gather`: at the first
of each iteration, and at every 64th.
"""

import os
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from dpl.comm import last_words, world
from dpl.comm.builders import by_rank
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.warn import refuse
from dpl.errors import disagreement, name_ranks
from dpl.train.draws.switch import switch
from dpl.train.loader.fingerprint import Fingerprint, differing_field
from dpl.train.loader.iteration import Iteration

_PERIOD = 64
_ONE_DATASET = (
    "dpl.DataLoader splits each batch itself, so every rank needs the whole dataset, and the same. "
    "Seed whatever builds it alike on all ranks, as with random_split(..., "
    "generator=torch.Generator().manual_seed(0)). If each rank's dataset is its own part, give "
    "split=False."
)
_NOT_SHARED = (
    "the ranks draw different numbers inside dpl.shared_rng(), since their generators differ. "
    "Give torch.manual_seed the same seed on all ranks. If only some ranks draw outside the "
    "training loop, or run over any loader, put that inside `with torch.random.fork_rng():`."
)


class Readings(NamedTuple):
    """A rank's iterations in which dpl had no part, since the ranks last compared theirs."""

    number: int = 0
    site: str = ""  # of the last


class _Report(NamedTuple):
    fingerprints: tuple[Fingerprint | None, ...]
    sites: tuple[str, ...]
    readings: Readings
    shared_draws: int | None  # see GeneratorSwitch.first_shared_block


class Audit:
    def __init__(self, group: world.Group | None) -> None:
        self._group = group
        self._calls: weakref.WeakKeyDictionary[Iteration, int] = weakref.WeakKeyDictionary()
        self._ranks = world.scheduler_of(group).ranks
        self._said: set[str] = set()
        # By the group's ranks. What is left when the job ends is compared then.
        self._uncompared: dict[tuple[int, ...], Readings] = last_words.on("readings")
        self._uncompared.pop(self._ranks, None)  # from before a shutdown()
        self._has_told_of_readings = False

    def note(self, iteration: Iteration) -> None:
        """Counts an iteration that has ended, if it was more than a peek and dpl had no part."""
        last = iteration.latest
        if last is None or iteration.used is not None or not iteration.owner.split:
            return
        is_reading = iteration.exhausted or (iteration.yielded > 1 and not last.for_training)
        if is_reading and not self._has_told_of_readings:
            number = self._uncompared.get(self._ranks, Readings()).number + 1
            self._uncompared[self._ranks] = Readings(number, iteration.site)

    def is_due(self, iteration: Iteration) -> bool:
        """Counts a step or a gather on one of its batches."""
        calls = self._calls[iteration] = self._calls.get(iteration, 0) + 1
        return calls % _PERIOD == 1 and len(self._ranks) > 1

    def run(self, iterations: list[Iteration]) -> None:
        """Collective. All ranks use the first iteration. The others are open, as under zip()."""
        own = _Report(
            tuple(None if each.owner.verified else each.owner.fingerprint for each in iterations),
            tuple(os.path.basename(each.site) for each in iterations),
            self._uncompared.pop(self._ranks, Readings()),
            switch.first_shared_block,
        )
        switch.first_shared_block = None
        header = Header("loaders", "compare loaders")
        operation = Operation(header, lambda _, all_metadata: by_rank(all_metadata), own)
        operation.on_host = True
        operation.advice = "Every rank must train on the same loader, and gather from it alike."
        reports: list[_Report] = world.scheduler_of(self._group).run(operation)
        same_ones = len({report.sites for report in reports}) == 1
        for place, iteration in enumerate(iterations if same_ones else iterations[:1]):
            found = [each for report in reports if (each := report.fingerprints[place])]
            if len(found) == len(reports) and not iteration.owner.verified:
                self._compare_datasets(iteration, found)
        if len({report.shared_draws for report in reports} - {None}) > 1:
            refuse(_NOT_SHARED, world.rank(self._group) == 0)
        held = zip(self._ranks, reports, strict=True)
        by_reader = {rank: {self._ranks: report.readings} for rank, report in held}
        self._has_told_of_readings |= len({report.readings.number for report in reports}) > 1
        _compare_readings(by_reader, speaks=world.rank(self._group) == 0)

    def _compare_datasets(self, iteration: Iteration, fingerprints: list[Fingerprint]) -> None:
        topic = f"the ranks' datasets differ, in the dpl.DataLoader read at {iteration.site}"
        if len({(each.length, each.subsets) for each in fingerprints}) > 1:
            sides = {
                rank: f"{each.length} samples"
                + (f", a Subset with checksum {each.subsets:08x}" if each.subsets else "")
                for rank, each in zip(self._ranks, fingerprints, strict=True)
            }
            raise disagreement(topic, sides, _ONE_DATASET)
        iteration.owner.verified = True
        if (path := differing_field(fingerprints)) is not None and topic not in self._said:
            self._said.add(topic)  # a script may make a new loader for each epoch
            message = (
                f"{topic}: dataset[i]{path} has other values from rank to rank. {_ONE_DATASET}"
            )
            refuse(message, world.rank(self._group) == 0)


def _compare_readings(
    held: Mapping[int, Mapping[tuple[int, ...], Readings]], speaks: bool = True
) -> None:
    """Raises if some ranks have read a loader alone. `held` is by global rank, then by group."""
    for ranks in {ranks for own in held.values() for ranks in own}:
        readings = {rank: held[rank].get(ranks, Readings()) for rank in ranks if rank in held}
        most = max(readings.values())
        readers = [rank for rank, each in readings.items() if each.number == most.number]
        if len(readers) < len(readings):
            refuse(
                f"{name_ranks(readers)} alone iterated over this dpl.DataLoader, and so saw only a "
                "share of each batch. Evaluate on all ranks, with dpl.average or loader.gather, or "
                "give one rank a torch DataLoader.",
                speaks,
                most.site,
            )


last_words.readers["readings"] = _compare_readings
