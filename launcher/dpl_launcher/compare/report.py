"""Words the verdict of `dpl-run --compare`."""

import math
import os
import textwrap
from collections import Counter

from dpl_launcher.compare import causes
from dpl_launcher.compare.differences import Gaps, Recording, all_gaps, find_difference, length
from dpl_launcher.errors import LaunchError

ONE_PROCESS_FAILED = (
    "the script has failed as one process, as shown above.\n"
    "  If it ran out of memory, the whole batch does not fit one process. Compare with a smaller\n"
    "  batch, or use dpl.MicrobatchLoader."
)
_LARGEST_ROUNDING = 0.25  # beyond this, a real difference could hide in it
_SHOWN = 4
_NOUNS = {"norms": "norms before clipping"}


def require_steps(ranks: Recording) -> None:
    for obstacle in ranks.of_kind("obstacle"):
        raise LaunchError(f"cannot compare: {obstacle['text']}")
    if not ranks.steps:
        raise LaunchError(
            "cannot compare: the script made no step() of an optimizer that is wrapped by "
            "dpl.DistributedOptimizer.\n  If it has resumed a finished run, start it afresh."
        )


def verdict(ranks: Recording, one: Recording, again: Recording | None) -> tuple[int, str]:
    """Returns dpl-run's status and its report. Raises if the runs show nothing either way."""
    if gaps := find_difference(ranks, one, again):
        return _differ(ranks, _describe(gaps, ranks), causes.explain(gaps, ranks, one))
    if why := causes.same_batches_on_all_ranks(ranks):
        return _differ(ranks, ["Every rank trains on the whole batch, so none saves time."], why)
    if ranks.steps.keys() != one.steps.keys() and not ranks.of_kind("joined"):
        counts = f"The ranks made {len(ranks.steps)} steps, and one process made {len(one.steps)}."
        cause = "the length of the loop depends on the number of ranks."
        return _differ(ranks, [counts], (cause, "Use the length of the one-process script."))

    gradients = (each for step in one.steps.values() for each in step["gradients"].values())
    if not any(0 < length(each) < math.inf for each in gradients):
        raise LaunchError("cannot compare: in these steps all gradients are zero, or not finite")
    of_gradients = (each for each in all_gaps(ranks, one) if each.quantity == "gradients")
    by_step = [max(each.by_name.values()) for each in of_gradients if each.by_name]
    if min(by_step) > _LARGEST_ROUNDING:
        raise LaunchError(
            f"cannot compare: the gradients differ by up to {_percent(max(by_step))}, but so do "
            "those of two runs of one process.\n  Seed the script's own generators, and if it "
            "computes in half precision, compare it in float32."
        )
    steps = Counter(number for number, _ in ranks.steps)
    lines = [f"Same: {ranks.size} ranks train as one process."]
    for number in range(len(ranks.optimizers)):
        if count := steps[number]:
            compared = f"{count} step{'s' * (count > 1)} in {ranks.precision((number, count))}"
        else:
            compared = "no step so far, so it is not checked. Raise --compare-steps"
        lines.append(f"  {_name(ranks, number)}: {compared}")
    largest = _percent(max(by_step))
    lines.append(f"  Gradients, buffers and updates agree. Largest gap in a gradient: {largest}")
    if again:
        lines.append("  Two runs of one process differ as much, so a small difference could hide.")
    return 0, "\n".join(lines)


def _differ(ranks: Recording, lines: list[str], explanation: tuple[str, str]) -> tuple[int, str]:
    for label, text in zip(("Likely cause", "Remedy"), explanation, strict=True):
        lines += textwrap.wrap(f"{label}: {text}", 94, subsequent_indent="  ")
    return 1, "\n  ".join([f"Different: {ranks.size} ranks do not train as one process.", *lines])


def _describe(gaps: Gaps, ranks: Recording) -> list[str]:
    (number, step), excessive = gaps.moment, gaps.excessive
    noun = _NOUNS.get(gaps.quantity, gaps.quantity)
    lines = [
        f"First at step {step} of {_name(ranks, number)}, in {len(excessive)} of "
        f"{len(gaps.by_name)} {noun}:"
    ]
    shown = sorted(excessive, key=excessive.__getitem__, reverse=True)[:_SHOWN]
    for name in shown:
        gap = excessive[name]
        size = f"off by {_percent(gap)}" if gap < math.inf else "finite in only one of the two"
        lines.append(f"  {name:<{max(map(len, shown))}}  {size}")
    return lines


def _name(ranks: Recording, number: int) -> str:
    optimizer = ranks.optimizers[number]
    return f"{optimizer['name']} ({optimizer['site'].removeprefix(os.getcwd() + os.sep)})"


def _percent(gap: float) -> str:
    return f"{gap:.0%}" if gap >= 0.1 else f"{gap * 100:.2g}%" if gap >= 1e-6 else "under 0.0001%"
