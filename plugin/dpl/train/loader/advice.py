"""Words the errors about batches whose weights dpl cannot get right alone."""

from dpl.train.loader.iteration import Batch, Iteration

_BY_HAND = (
    "give auto_weight=False, keep loader.samples with each batch and pass it to dpl.set_weight"
)


def _loader(iteration: Iteration) -> str:
    return f"the dpl.DataLoader read at {iteration.site}"


def two_batches(batch: Batch, other: Batch) -> str:
    names = dict.fromkeys(_loader(each.iteration) for each in (other, batch))
    sources = "two loaders" if other.iteration.owner is not batch.iteration.owner else "one loader"
    return (
        f"this pass has new batches of {sources} ({', and '.join(names)}), which are divided "
        "differently among the ranks. A pass has one weight, so that differs from one process. "
        "Make a backward pass for each batch, or give auto_weight=False and multiply each mean by "
        "n / dpl.average(n), where n is its loader.samples. If one loader is not trained on, fetch "
        "from it under torch.no_grad()."
    )


def untraced(iteration: Iteration) -> str:
    return (
        f"dpl cannot tell which batch of {_loader(iteration)} is in use, and the weights or the "
        "position depend on that. A batch has vanished before it was used: it was skipped, or read "
        "ahead, as by a prefetcher that passes on copies. dpl follows only tensors, and under "
        "torch.compile no copies. Have the prefetcher keep each original batch for as long as its "
        "copy is in use. If the script reads a list of batches ahead, take each out as it is used. "
        "To skip an epoch's first batches, fetch them under torch.no_grad(). For "
        f"the weights, you can also {_BY_HAND}."
    )


def older_loss(iteration: Iteration) -> str:
    return (
        f"this loss was computed before the latest batches of {_loader(iteration)} were used. "
        "dpl cannot tell which batch it is of, and their shares differ. Call backward() on each "
        f"loss before you fetch the next batch, or {_BY_HAND}."
    )


def stored(site: str) -> str:
    return (
        f"a pass comes after the end of the dpl.DataLoader read at {site}, whose shares are "
        "uneven. It may be on a batch that was stored or read ahead, as by a prefetcher. dpl "
        "cannot tell which: it follows no copies that a plain loop has stored, and nothing under "
        f"torch.compile. Train inside the loop over the loader, or {_BY_HAND}. If the pass is on "
        "other data, call dpl.set_weight before it."
    )


def stored_result(site: str) -> str:
    return (
        f"this dpl.Mean is updated after the end of the dpl.DataLoader read at {site}, whose "
        "batches were not used in that loop, and whose shares differ. The value may be of a batch "
        "that was stored, and dpl cannot tell which. Evaluate inside the loop over the loader, or "
        "keep loader.samples with each batch and pass it as weight=. For another value, give "
        "weight=1."
    )


def end_of_loop(iteration: Iteration) -> str:
    return (
        f"{_loader(iteration)} was read ahead to its end, as by a prefetcher. dpl cannot tell "
        "whether this call is about its last batch, whose shares are uneven, or comes after the "
        "loop. Make the call for every batch, as with dpl.Mean. If it comes after the loop, call "
        "dpl.set_weight(1) before it."
    )


def dropped_samples(batch: Batch) -> str:
    return (
        f"the collate_fn of {_loader(batch.iteration)} has left out samples. Under no_sync() and "
        "in a pipeline the other ranks cannot learn that in time to weight their gradients. "
        "Give the loader a weight_fn, such as lambda batch: len(batch[0])."
    )


def closure_over(iteration: Iteration) -> str:
    return (
        f"the closure runs over {_loader(iteration)}, whose batches are divided differently among "
        "the ranks. Its gradients are right, but no weights make its loss that of one process, "
        "which misleads a line search. In the closure, add up dpl.average(loss) of each batch."
    )


def repeated_rest(iteration: Iteration) -> str:
    return (
        f"this pass repeats a stored batch of {_loader(iteration)}, as itertools.cycle does. That "
        "loader was resumed in mid-epoch, so the epoch's earlier batches would never come again. "
        "Use a generator with `while True: yield from loader`."
    )
