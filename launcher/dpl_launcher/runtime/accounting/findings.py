"""Says what slows a job down, from all its ranks' ledgers."""

from collections.abc import Sequence
from statistics import median_high, median_low
from typing import NamedTuple

from dpl_launcher.runtime.accounting.ledger import Reading, Totals
from dpl_launcher.runtime.wording import format_ranges, name_hosts

# A rank is a straggler if it waits this much less of the time than a typical one.
_STRAGGLING = 0.15
# The loader starves a job whose typical rank waits for it this much of the time.
_STARVING = 0.2
# A model is too small if this much of a step would not shrink on more ranks.
_MOSTLY_FIXED = 0.5

_FASTER_LOADING = "Give the loader more num_workers, or make a sample cheaper to read."


class Figures(NamedTuple):
    """One rank's measurements."""

    rank: int
    host: str
    reading: Reading
    period: Totals  # the reading's whole or recent one

    @property
    def loading(self) -> float:
        return self.period.fraction(self.period.loading)

    @property
    def waiting(self) -> float:
        return self.period.fraction(self.period.waiting)


class Finding(NamedTuple):
    kind: str
    ranks: list[int]
    text: str


def findings(ranks: Sequence[Figures]) -> list[Finding]:
    found = _stragglers(ranks), _starving(ranks), _too_small(ranks), _oversubscribed(ranks)
    return [finding for finding in found if finding]


def _stragglers(ranks: Sequence[Figures]) -> Finding | None:
    typical = median_high(rank.waiting for rank in ranks)
    late = [rank for rank in ranks if rank.waiting < typical - _STRAGGLING]
    if not late:
        return None
    numbers = [rank.rank for rank in late]
    who = f"{format_ranges(numbers)} on {name_hosts(rank.host for rank in late)}"
    text = f"Rank {who} is a straggler" if len(late) == 1 else f"Ranks {who} are stragglers"
    text += f": a typical rank waits {typical:.0%} of the time."
    usual_loading = median_low(rank.loading for rank in ranks if rank.rank not in numbers)
    if all(rank.loading - usual_loading > (typical - rank.waiting) / 2 for rank in late):
        text += f"\nThe cause is the loading of data there. {_FASTER_LOADING}"
    elif all(rank.period.steps and not rank.reading.balanced for rank in ranks):
        text += "\nGive dpl's loader balance=True, so that slower ranks get fewer samples."
    return Finding("straggler", numbers, text)


def _starving(ranks: Sequence[Figures]) -> Finding | None:
    typical = median_low(rank.loading for rank in ranks)
    if typical < _STARVING:
        return None
    text = (
        f"The loader starves the job: a typical rank waits for data {typical:.0%} of the time."
        f"\n{_FASTER_LOADING}"
    )
    return Finding("loader", [rank.rank for rank in ranks if rank.loading >= _STARVING], text)


def _too_small(ranks: Sequence[Figures]) -> Finding | None:
    """Says if the model is too small to gain from more ranks.

    This is Amdahl's bound for the busiest rank: only loading, forward and backward shrink with its
    part of the batch.
    """
    busiest = max((rank.period for rank in ranks), key=lambda t: t.fraction(t.compute + t.loading))
    # On shared cores, or with a straggler that changes, waiting is no cost of the model's size.
    fixed = busiest.fraction(busiest.update + busiest.communication)
    if not busiest.steps or fixed < _MOSTLY_FIXED:
        return None
    text = (
        f"The model is too small to gain from more ranks at this batch size: {fixed:.0%} of a step "
        f"is communication and the update,\nso twice the ranks would be at most "
        f"{2 / (1 + fixed):.2f}x as fast. Give each rank more samples per step."
    )
    return Finding("small model", [], text)


def _oversubscribed(ranks: Sequence[Figures]) -> Finding | None:
    if not (crowded := [rank for rank in ranks if rank.reading.oversubscribed]):
        return None
    text = (
        f"There are more ranks than cores on {name_hosts(rank.host for rank in crowded)}, so they "
        "also wait for their turn. Start fewer."
    )
    return Finding("oversubscribed", [rank.rank for rank in crowded], text)
