"""Formats the table that --summary prints. --status uses the same columns."""

from collections.abc import Iterable, Mapping, Sequence

from dpl_launcher.runtime.accounting.findings import Figures, Finding, findings
from dpl_launcher.runtime.accounting.ledger import Totals

FRACTIONS = "loading", "compute", "communication", "waiting", "share", "padding"


def summarise(ranks: Sequence[Figures], size: int) -> str:
    """Has findings only if there are figures of all the job's `size` ranks."""
    rows = [
        {"rank": str(rank), "host": host, "steps": str(reading.steps)}
        | rate_cells(rates(period))
        | {"CPU": f"{reading.cpu:.0%}", "peak memory": mebibytes(reading.peak_memory)}
        for rank, host, reading, period in ranks
    ]
    found = findings(ranks) if len(ranks) == size else []
    return "\n  ".join(["summary", *table(rows), *finding_lines(found)])


def rates(period: Totals) -> dict[str, float | None]:
    """Returns the steps per second and the FRACTIONS. None is what the job gives no figure for."""
    return {
        "steps_per_second": period.fraction(period.steps) if period.steps else None,
        "loading": period.fraction(period.loading),
        "compute": period.fraction(period.compute + period.update),
        "communication": period.fraction(period.communication),
        "waiting": period.fraction(period.waiting),
        "share": period.samples / period.batch_samples if period.batch_samples else None,
        "padding": 1 - period.tokens / period.padded_tokens if period.padded_tokens else None,
    }


def rate_cells(values: Mapping[str, float | None]) -> dict[str, str]:
    rate = values["steps_per_second"]
    cells = {"steps/s": "-" if rate is None else f"{rate:.3g}" if rate < 100 else f"{rate:.0f}"}
    return cells | {name: "" if (v := values[name]) is None else f"{v:.0%}" for name in FRACTIONS}


def mebibytes(count: int | None) -> str:
    return f"{count / 2**20:,.0f} MiB" if count else ""


def table(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Returns a line of titles and one for each row. A column with only empty cells is left out."""
    columns = [[title, *(row[title] or "-" for row in rows)] for title in rows[0]]
    columns = [column for column in columns if any(row[column[0]] for row in rows)]
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.rjust, line, widths)) for line in zip(*columns, strict=True)]


def finding_lines(found: Iterable[Finding]) -> list[str]:
    return [line for finding in found for line in finding.text.splitlines()]
