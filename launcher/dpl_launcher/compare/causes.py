"""Gives the likely cause of a difference, as far as the numbers show it, and the remedy."""

import math

from dpl_launcher.compare.differences import Gaps, Moment, Recording, gaps_between, length

_USE_LOADER = (
    "Read the batches with dpl.DataLoader, and give it the size of the whole batch. Leave out "
    "samplers and batch sizes that depend on the rank or on dpl.size()."
)
_OF_FACTOR = (
    'If the loss is a sum over the samples, give DistributedOptimizer loss_reduction="sum". '
    "Remove any scaling by dpl.size(): dpl has already averaged the gradients."
)
_BY_QUANTITY = {
    "options": (
        "the learning rate or its schedule depends on dpl.size(), or on a rank's own loss.",
        "Use the values of the one-process script, and give a scheduler dpl.average(loss).",
    ),
    "buffers": (
        "these buffers are updated from one rank's share of the batch, or from microbatches.",
        'Update them from dpl.allreduce or dpl.allgather. With batch_norm="local", this is meant.',
    ),
    "updates": (
        "the gradients agree, so something changes the update itself, such as a step hook or a "
        "limit for clipping that depends on the number of ranks.",
        "Make the update independent of dpl.size(), and of a rank's own samples.",
    ),
}


def explain(gaps: Gaps, ranks: Recording, one: Recording) -> tuple[str, str]:
    """Returns the cause and the remedy."""
    if gaps.quantity in _BY_QUANTITY:
        return _BY_QUANTITY[gaps.quantity]
    if found := _other_samples(gaps.moment, ranks, one):
        return found
    if factor := _factor(gaps, ranks, one):
        return f"a constant factor. The ranks' gradients are {factor} one process's.", _OF_FACTOR
    if ranks.optimizers[gaps.moment[0]]["has_local"]:
        return (
            "the model has dpl.local parts. Each rank has its own, and one process has only one.",
            "If that is meant, compare the script without dpl.local.",
        )
    buffers, expected = (run.steps[gaps.moment]["buffers"] for run in (ranks, one))
    if gaps._replace(by_name=gaps_between(buffers, expected, False)).excessive:
        return (
            "the buffers differ too, so a layer such as batch norm takes its statistics from other "
            "samples than in one process.",
            'Give batch_norm="local" only if each rank runs its own tasks, as in meta-learning. '
            "Or use a norm that needs no batch, such as GroupNorm.",
        )
    names, differing = list(gaps.by_name), gaps.excessive
    # Far below the others, so that it is not merely a small gradient that slips through.
    agreement = min(gaps.tolerance, max(differing.values()) / 20)
    if gaps.quantity == "gradients" and gaps.by_name[names[-1]] < agreement:
        last = next(name for name in reversed(names) if name in differing)
        return (
            f"the parameters after {last} agree, so the difference begins there in backward. A "
            "hook may clip or edit a rank's own gradient, or a term of the loss that reaches only "
            "these layers may couple the samples, as one that balances experts does.",
            "Change p.grad after backward(), and compute such a term on the whole batch, with "
            "loader.gather(..., grad=True).",
        )
    return (
        "the loss is no mean of one term for each sample. A Dice or contrastive loss, mining of "
        "the hardest samples and statistics of the batch each see only one rank's share.",
        "Compute it on the whole batch, with loader.gather(output, grad=True). If the loss is a "
        "mean over tokens, give the loader a weight_fn that counts them. The table of limits in "
        "the docs has the rarer causes.",
    )


def same_batches_on_all_ranks(ranks: Recording) -> tuple[str, str] | None:
    """The gradients are then those of one process, and yet the batch has not been split.

    An input that never changes shows nothing: it may be a graph, of which each rank scores a part.
    """
    seen = set()
    for inputs in map(ranks.inputs, ranks.steps):
        if len(inputs) > 1 and inputs[0]["rows"] and not any(each["loaded"] for each in inputs):
            if any(each["rows"] != inputs[0]["rows"] for each in inputs):
                return None
            seen.add(tuple(inputs[0]["rows"]))
    if len(seen) < 2:
        return None
    return "a plain torch DataLoader is left in, or all ranks draw the same batch.", _USE_LOADER


def _other_samples(moment: Moment, ranks: Recording, one: Recording) -> tuple[str, str] | None:
    together, alone = ranks.inputs(moment), one.inputs(moment)[0]
    rows = [row for each in together for row in each["rows"]]
    # Rows of other shapes, as after other padding, need not even be samples.
    shapes = {tuple(shape) for each in [*together, alone] for shape in each["row_shapes"]}
    counts = sum(each["loaded"] for each in together), alone["loaded"]
    if not any(counts) and len(shapes) == 1:
        counts = len(rows), len(alone["rows"])
    if len(shapes) == 1 and set(rows) == set(alone["rows"]):
        return None
    if counts[0] != counts[1]:
        cause = "other samples. The ranks had {} in this step, and one process had {}."
        return cause.format(*counts), _USE_LOADER
    if len(shapes) != 1:
        return None
    return (
        "other samples. The model's input differs from that of one process.",
        f"{_USE_LOADER} Look also for a step that mixes or normalises a batch's samples. Draws "
        "from a generator of the script's own differ too, but do no harm.",
    )


def _factor(gaps: Gaps, ranks: Recording, one: Recording) -> str | None:
    found, expected = (run.steps[gaps.moment][gaps.quantity] for run in (ranks, one))
    size, expected_size = (length(list(map(length, each.values()))) for each in (found, expected))
    if not (0 < size < math.inf and 0 < expected_size < math.inf):
        return None
    factor = size / expected_size
    scaled = {name: [value / factor for value in sketch] for name, sketch in found.items()}
    left = gaps._replace(by_name=gaps_between(scaled, expected, True))
    times = max(factor, 1 / factor)
    if not left.excessive:
        shown = ranks.size if math.isclose(times, ranks.size, rel_tol=0.01) else f"{times:.3g}"
        return f"{shown} times" if factor > 1 else f"1/{shown} of"
    # Where the shares are uneven, a sum that is taken for a mean is off by nearly this factor.
    if math.isclose(1 / factor, ranks.size, rel_tol=0.1) and max(left.by_name.values()) < 0.25:
        return f"about 1/{ranks.size} of"
    return None
