"""The loaders feed GPUs from pinned memory and workers, and microbatches train as one there."""

import pytest
import torch

import dpl
from gpu.late_streams import with_late_streams
from support import loops, text
from support.oracle import assert_trains_as_one, prepared
from support.ranks import on_ranks


def moved(run, loader):
    """Each pinned batch is dropped while its copy may still wait on the stream."""
    for batch in loader:
        assert run.alone or all(each.is_pinned() for each in batch)
        yield [each.to(run.device, non_blocking=True) for each in batch]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
@on_ranks("2-gpu")
@with_late_streams
def test_pinned_batches_train_as_one(options):
    def script(run):
        model, optimizer = loops.learner(run)
        pinning = {} if run.alone else {"pin_memory": True, **options}
        # The last batch has one sample, so a rank gets filler.
        loader = loops.load(run, loops.pairs(run, 15), 7, **pinning)
        for _ in range(2):  # the second epoch forks while a communicator is up
            loops.fit(model, optimizer, moved(run, loader))
        return model

    assert_trains_as_one(script)


@on_ranks("2-gpu")
def test_pinned_microbatches_from_workers_train_as_one():
    def script(run):
        def loss(model, part):
            assert run.alone or part.is_pinned()
            return text.token_loss(model, part.to(run.device, non_blocking=True))

        model, optimizer = prepared(run, text.language_model, torch.optim.SGD)
        loader = text.microbatches(run, text.sentences(), pin_memory=True, num_workers=1)
        return text.fit(model, optimizer, loader, loss)

    assert_trains_as_one(script)


@pytest.mark.parametrize("clipping", ["max_grad_norm", "sharded", "torch's", "dpl's"])
@on_ranks("2-gpu")
@with_late_streams
def test_uneven_microbatches_are_clipped_as_in_one_process(clipping):
    """A rank with one pass and a rank with several hold their gradients in different places."""
    limit, passes = 0.05, []
    options = {
        "max_grad_norm": {"max_grad_norm": limit},
        "sharded": {"max_grad_norm": limit, "shard": True},
    }.get(clipping, {})

    def script(run):
        model, optimizer = prepared(run, text.language_model, torch.optim.SGD, **options)
        is_dpls = clipping == "dpl's" and not run.alone
        clip = dpl.clip_grad_norm_ if is_dpls else torch.nn.utils.clip_grad_norm_
        norms, by_count = [], {"microbatch_size": 2, "lengths": None, "max_tokens": None}
        for batch in text.microbatches(run, text.sentences(16), batch_size=5, **by_count):
            optimizer.zero_grad()
            for part in batch:
                text.token_loss(model, part).backward()
            norm = None if options else clip(model.parameters(), limit)
            optimizer.step()
            norms.append(optimizer.grad_norm.clone() if options else norm)
            if not run.alone:
                passes.append(len(batch))
        return model, *norms

    results = assert_trains_as_one(script, 1e-8)
    assert min(results[-len(passes) :]) > limit  # so every step was clipped
    by_step = [sorted(counts) for counts in zip(*dpl.allgather_object(passes), strict=True)]
    assert by_step == [[1, 2], [1, 2], [1, 2], [0, 1]]
