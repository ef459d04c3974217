"""Compares the ranks' datasets, their shared draws, and their loops that trained nothing.

Iterating is not collective, so this is a round of its own in `step()` or `gather`: at the first
of each iteration, and at every 64th.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from dpl.comm import world
from dpl.comm.builders import by_rank
from dpl.comm.engine.operation import BareRound, Header
from dpl.comm.warn import refuse
from dpl.errors import disagreement, name_ranks
from dpl.train.draws.switch import switch
from dpl.train.loader.checks.evaluations import Evaluations, Readings
from dpl.train.loader.fingerprint import Fingerprint, differing_field
from dpl.train.loader.iteration import Iteration

_PERIOD = 64
_ONE_DATASET = (
    "dpl.DataLoader splits each batch itself, so every rank needs the whole dataset, and the same. "
    "Seed whatever builds it alike on all ranks, as with random_split(..., "
    "generator=torch.Generator().manual_seed(0)). If each rank's dataset is its own part, give "
    "split=False."
)
_ALONE = (
    "alone iterated over this dpl.DataLoader, and so saw only a share of each batch. Evaluate on "
    "all ranks, with dpl.Mean or loader.gather, or give one rank a torch DataLoader. If a share is "
    "what you want, declare that with dpl.local(loader)."
)
_UNCOMBINED = (
    "this loop runs a model on each rank's share of the batches, and the ranks have not combined "
    "their results, so each has those of its share alone. Add up a metric in a dpl.Mean, or join "
    "predictions with loader.gather. If each rank's results are its own, or you combine them "
    "later or outside dpl, declare that with dpl.local(loader)."
)
_NOT_SHARED = (
    "the ranks draw different numbers inside dpl.shared_rng(), since their generators differ. "
    "Give torch.manual_seed the same seed on all ranks. If only some ranks draw outside the "
    "training loop, or run over any loader, put that inside `with torch.random.fork_rng():`."
)


class _Report(NamedTuple):
    fingerprints: tuple[Fingerprint | None, ...]
    sites: tuple[str, ...]
    readings: Readings
    shared_draws: int | None  # see GeneratorSwitch.first_shared_block


class Audit:
    def __init__(self, group: world.Group | None) -> None:
        self.evaluations = Evaluations()
        self._group = group
        self.ranks = world.scheduler_of(group).ranks
        self._said: set[str] = set()  # under --no-strict, each thing is said once

    def take_readings(self) -> Readings:
        readings, self.evaluations.readings = self.evaluations.readings, Readings()
        return Readings() if "readings" in self._said else readings

    def last_readings(self) -> Readings:
        """For the end of the job, after which nothing can be combined any more."""
        self.evaluations.judge()
        return self.take_readings()

    def is_due(self, iteration: Iteration) -> bool:
        """Counts a step or a gather on one of its batches."""
        iteration.chances_to_compare += 1
        return iteration.chances_to_compare % _PERIOD == 1 and len(self.ranks) > 1

    def run(self, iterations: list[Iteration]) -> None:
        """Collective. All ranks use the first iteration. The others are open, as under zip()."""
        own = _Report(
            tuple(None if each.owner.verified else each.owner.fingerprint for each in iterations),
            tuple(os.path.basename(each.site) for each in iterations),
            self.take_readings(),
            switch.first_shared_block,
        )
        switch.first_shared_block = None
        header = Header("loaders", "compare loaders")
        operation = BareRound(header, own)
        operation.advice = "Every rank must train on the same loader, and gather from it alike."
        reports: list[_Report] = by_rank(world.scheduler_of(self._group).run(operation))
        same_ones = len({report.sites for report in reports}) == 1
        for place, iteration in enumerate(iterations if same_ones else iterations[:1]):
            found = [each for report in reports if (each := report.fingerprints[place])]
            if len(found) == len(reports) and not iteration.owner.verified:
                self._compare_datasets(iteration, found)
        draws = {report.shared_draws for report in reports} - {None}
        if len(draws) > 1 and "draws" not in self._said:
            self._said.add("draws")
            refuse(_NOT_SHARED, world.rank(self._group) == 0)
        by_reader = {r: report.readings for r, report in zip(self.ranks, reports, strict=True)}
        if fault := _fault_in(by_reader):
            self._said.add("readings")
            refuse(fault[0], world.rank(self._group) == 0, fault[1])

    def _compare_datasets(self, iteration: Iteration, fingerprints: list[Fingerprint]) -> None:
        topic = f"the ranks' datasets differ, in the dpl.DataLoader read at {iteration.site}"
        if len({(each.length, each.subsets) for each in fingerprints}) > 1:
            sides = {
                rank: f"{each.length} samples"
                + (f", a Subset with checksum {each.subsets:08x}" if each.subsets else "")
                for rank, each in zip(self.ranks, fingerprints, strict=True)
            }
            raise disagreement(topic, sides, _ONE_DATASET)
        iteration.owner.verified = True
        if (path := differing_field(fingerprints)) is not None and topic not in self._said:
            self._said.add(topic)  # a script may make a new loader for each epoch
            message = (
                f"{topic}: dataset[i]{path} has other values from rank to rank. {_ONE_DATASET}"
            )
            refuse(message, world.rank(self._group) == 0)


def _fault_in(readings: Mapping[int, Readings]) -> tuple[str, str] | None:
    """Returns the message and the script's line, if results cover only a share of each batch."""
    most = max(readings.values())
    readers = [rank for rank, each in readings.items() if each.evaluations == most.evaluations]
    # A rank may have run no model only because it had no microbatch.
    if len(readers) < len(readings) and len({each.loops for each in readings.values()}) > 1:
        return f"{name_ranks(readers)} {_ALONE}", most.site
    site = max(each.uncombined for each in readings.values())
    return (_UNCOMBINED, site) if site else None


def compare_last_readings(held: Mapping[int, Mapping[tuple[int, ...], Readings]]) -> None:
    """`held` is by global rank, then by group."""
    for ranks in {ranks for own in held.values() for ranks in own}:
        readings = {rank: held[rank].get(ranks, Readings()) for rank in ranks if rank in held}
        if fault := _fault_in(readings):
            refuse(fault[0], site=fault[1])
