"""Each mistake's error says what the ranks did, and lists a remedy that gives the right weights.

A script takes `mended`. Rank 1 is the one at fault, and the plain process always runs it mended.
"""

import contextlib
import itertools
import math
import re
import traceback

import pytest
import torch
from torch import nn
from torch.utils import data

import dpl
from support.oracle import (
    Together,
    assert_trains_as_one,
    mean_loss,
    mlp,
    prepared,
    small_thresholds,
)
from support.ranks import on_ranks

everywhere = on_ranks("3-shm", slow=("2-mpi", "3-sim"))
DECIDE = re.escape('if dpl.allreduce(torch.as_tensor(skip), "max"): continue')
NO_SYNC = re.escape("with opt.no_sync():")
LINE = r"at \S*test_history.py:\d+\n"
ROWS = 12  # so that the ranks' shares are even, as they must be with no weights


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def batches(run, source="loader", count=4, rows=ROWS):
    """Yields this rank's shares: from a dpl.DataLoader, with set_weight, or with neither."""
    whole = run.whole(count * rows, 6)
    if source == "loader":
        yield from (data.DataLoader if run.alone else dpl.DataLoader)(whole, rows)
    for batch in whole.split(rows) if source != "loader" else ():
        if source == "weights":
            yield run.take(batch, run.counts(rows))
        else:
            yield batch if run.alone else batch.chunk(dpl.size())[dpl.rank()]


def at_fault(run):
    return run.alone or dpl.rank() == 1


def decided(run, mended, skip):
    return dpl.allreduce(torch.as_tensor(skip), "max") if mended and not run.alone else skip


def one_step(model, optimizer, x):
    optimizer.zero_grad()
    mean_loss(model, x).backward()
    optimizer.step()


def assert_explained(script, expected, culprits=(1,)):
    with small_thresholds(), pytest.raises(dpl.MismatchError, match=f"(?s){expected}") as caught:
        script(Together({}), mended=False)
        dpl.barrier()
    traceback.clear_frames(caught.tb)  # autograd's thread keeps the error, and so the optimizer
    assert caught.value.ranks == culprits
    assert str(caught.value).count("\n  - ") <= 5


def assert_explained_and_mended(script, expected, culprits=(1,)):
    assert_trains_as_one(lambda run: script(run, mended=True))
    backend = dpl.stats()["backend"]
    dpl.shutdown()  # so that the steps are counted from 0
    dpl.init(backend)
    assert_explained(script, expected, culprits)


def went_on(source):
    """What the error says of a rank that has skipped a batch."""
    return "left 1 batch with no pass" if source == "loader" else "waits in set_weight"


class OutOfMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError


@everywhere
@pytest.mark.parametrize(
    ("source", "where", "norm"),
    [
        ("loader", 1, False),
        *(slow("loader", where, False) for where in (0, 3)),
        ("weights", 1, False),
        slow("loader", 1, True),
    ],
)
def test_a_batch_skipped_for_a_nan(source, where, norm):
    def script(run, mended):
        layer = nn.BatchNorm1d if run.alone else dpl.SyncBatchNorm
        make = (lambda: nn.Sequential(mlp(), layer(3).double())) if norm else mlp
        model, optimizer = prepared(run, make, torch.optim.SGD)
        for _ in range(2):
            for number, x in enumerate(batches(run, source)):
                loss = mean_loss(model, x) * (math.nan if number == where and at_fault(run) else 1)
                if decided(run, mended, not loss.isfinite()):
                    continue
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return model

    assert_explained_and_mended(
        script, rf"rank 1: {where} steps?, then 0 passes; {went_on(source)}.*{DECIDE}"
    )


@everywhere
@pytest.mark.parametrize("source", ["loader", slow("weights")])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_batch_skipped_for_lack_of_memory(source, where):
    def script(run, mended):
        model, optimizer = prepared(run)
        for number, x in enumerate(batches(run, source, rows=11)):
            fails, skip = number == 1 and at_fault(run), False
            optimizer.zero_grad()
            try:
                hidden = model[:2](x)
                if fails and where == "forward":
                    raise torch.OutOfMemoryError
                loss = model[2:](OutOfMemory.apply(hidden) if fails else hidden).square().mean()
                with run.no_sync(optimizer) if mended else contextlib.nullcontext():
                    loss.backward()
            except torch.OutOfMemoryError:
                skip = True
            if decided(run, mended, skip):
                continue
            optimizer.step()
        return model

    facts = f"rank 1: 1 step, then 0 passes; {went_on(source)}"
    assert_explained_and_mended(script, f"{facts}.*{DECIDE}.*may raise.*{NO_SYNC}")


@everywhere
@pytest.mark.parametrize(
    ("source", "logs"),
    [("loader", False), ("loader", True), ("weights", False), ("neither", False)],
)
def test_a_skipped_step(source, logs):
    def script(run, mended):
        model, optimizer = prepared(run)
        for number, x in enumerate(batches(run, source)):
            optimizer.zero_grad()
            mean_loss(model, x).backward()
            if decided(run, mended, number == 1 and at_fault(run)):
                continue
            if logs:
                run.average(x.mean())
            optimizer.step()
        return model

    assert_explained_and_mended(script, f"rank 1: 1 step, then 1 pass;.*or a step.*{DECIDE}")


@everywhere
@pytest.mark.parametrize("calls_set_weight", [True, False])
@pytest.mark.parametrize("source", ["loader", slow("weights")])
def test_a_rank_that_leaves_out_its_pass_but_steps(source, calls_set_weight):
    def script(run, mended):
        model, optimizer = prepared(run)
        for number, x in enumerate(batches(run, source)):
            skip = number == 1 and not run.alone and dpl.rank() == 1
            if run.alone and number == 1:
                x = torch.cat([part for r, part in enumerate(x.chunk(run.ranks)) if r != 1])
            if not run.alone and (mended or (skip and calls_set_weight)):
                dpl.set_weight(0 if skip else len(x))
            optimizer.zero_grad()
            if not skip:
                mean_loss(model, x).backward()
            optimizer.step()
        return model

    facts = rf"rank 1: 1 step, [^\n]*waits in {'set_weight' if calls_set_weight else 'step'} {LINE}"
    assert_explained_and_mended(script, f"{facts}.*all ranks must call dpl.set_weight")


@everywhere
@pytest.mark.parametrize("remedy", ["no_sync", slow("grad")])
@pytest.mark.parametrize(
    ("source", "when"),
    [
        *(("loader", when) for when in ("in step", "after step", "between")),
        *(slow("loader", when) for when in ("first", "last", "own loader")),
        slow("weights", "after step"),
        slow("neither", "after step"),
        ("neither", "last"),
    ],
)
def test_a_lone_pass(source, when, remedy):
    def script(run, mended):
        model, optimizer = prepared(run)
        probe = run.whole(2, 6).requires_grad_()

        def saliency(now):
            if now != when or run.alone or dpl.rank() != 1:
                return
            # A peek, since one rank's whole iteration gets a warning of its own.
            loader = dpl.DataLoader(range(50, 70), 10) if when == "own loader" else [None]
            for _ in itertools.islice(loader, 1):
                if mended and remedy == "grad":
                    torch.autograd.grad(model(probe).sum(), probe)
                    continue
                with optimizer.no_sync() if mended else contextlib.nullcontext():
                    model(probe).sum().backward()
                optimizer.zero_grad()

        saliency("first")
        for epoch in range(2):
            for number, x in enumerate(batches(run, source, rows=ROWS - (source != "neither"))):
                saliency("in step" if number == 2 else "")
                one_step(model, optimizer, x)
                saliency("after step" if number == 1 else "")
            saliency("last" if epoch else "between")
            saliency("" if epoch else "own loader")
        return model

    assert_explained_and_mended(
        script, rf"rank 1: [^\n]*waits in backward {LINE}.*{NO_SYNC}.*autograd.grad"
    )


@everywhere
@pytest.mark.parametrize("logs", [False, True])
def test_ranks_with_different_numbers_of_passes(logs):
    def script(run, mended):
        model, optimizer = prepared(run)
        for x in batches(run, rows=2 * run.ranks + 1):
            optimizer.zero_grad()
            for index, task in enumerate(x.split(1), start=1):
                local = mended and index < len(x)
                with run.no_sync(optimizer) if local else contextlib.nullcontext():
                    (mean_loss(model, task) / len(x)).backward()
            if logs:
                run.average(x.mean())
            optimizer.step()
        return model

    expected = rf"rank 0: 0 steps, then 2 passes;[^\n]* in backward.*the last inside `{NO_SYNC}"
    assert_explained_and_mended(script, expected, culprits=(0,) if dpl.size() > 2 else (1,))


@everywhere
def test_a_loop_that_one_rank_breaks_off():
    def script(run, mended):
        model, optimizer = prepared(run)
        for _ in range(2):
            for number, x in enumerate(batches(run)):
                one_step(model, optimizer, x)
                if decided(run, mended, number == 1 and at_fault(run)):
                    break
        return model

    assert_explained_and_mended(script, f"rank 1: 2 steps, .*leave the loop.*{DECIDE}")


@everywhere
def test_a_lone_forward_pass_through_a_synchronized_norm():
    def script(run, mended):
        layer = nn.BatchNorm1d if run.alone else dpl.SyncBatchNorm
        make = lambda: nn.Sequential(mlp(), layer(3).double())  # noqa: E731
        model, optimizer = prepared(run, make, torch.optim.SGD)
        for x in batches(run):
            one_step(model, optimizer, x)
        if at_fault(run):
            model.train(not mended)(x)
        return model.train()

    assert_explained_and_mended(
        script, r"rank 1: 4 steps, then 0 passes; waits in batch_norm.*model.eval\(\)"
    )


@everywhere
@pytest.mark.parametrize("mistake", ["seed", "peek"])
def test_loaders_that_differ_get_their_remedy(mistake):
    def script(run, mended):
        model, optimizer = prepared(run)
        seed = int(mistake == "seed" and dpl.rank() == 1)
        loader = dpl.DataLoader(run.whole(48, 6), ROWS, shuffle=True, seed=seed)
        if mistake == "peek" and dpl.rank() == 1:
            next(iter(loader))
        for x in loader:
            one_step(model, optimizer, x)

    assert_explained(script, "same dataset, sampler, seed.*set_epoch")


@everywhere
def test_a_collective_of_one_rank_keeps_its_own_remedy_first():
    def script(run, mended):
        model, optimizer = prepared(run)
        for x in batches(run):
            one_step(model, optimizer, x)
            if mended or dpl.rank() == 1:
                run.average(x.mean())
        return model

    assert_explained(script, r"in average.*mend it:\n  - Every rank must make each collective call")


@everywhere
def test_a_shorter_loop_with_no_loader():
    def script(run, mended):
        model, optimizer = prepared(run)
        with run.join() if mended else contextlib.nullcontext():
            for number, x in enumerate(batches(run, "neither")):
                if run.alone and number == 3:
                    x = torch.cat([part for r, part in enumerate(x.chunk(run.ranks)) if r != 1])
                if run.alone or number < 3 or dpl.rank() != 1:
                    one_step(model, optimizer, x)
        return model

    assert_explained_and_mended(
        script, r"rank 1: 3 steps, then 0 passes; waits in barrier.*with dpl\.join\(\):"
    )


@everywhere
@pytest.mark.parametrize(
    ("source", "expected"),
    [("loader", f"left 1 batch with no pass; has ended.*{DECIDE}"), ("neither", r"dpl\.join")],
)
def test_a_rank_that_has_ended_leaves_its_history(source, expected):
    run = Together({})
    model, optimizer = prepared(run)
    rank, words = dpl.rank(), f"(?s)rank 1 .* ended.*rank 1: 3 steps, .*{expected}"
    with pytest.raises(dpl.PeerError, match=words) if rank != 1 else contextlib.nullcontext():
        for number, x in enumerate(batches(run, source)):
            if number < 3 or rank != 1:
                one_step(model, optimizer, x)


@on_ranks("3-shm")
def test_a_mismatch_of_shapes_gets_no_advice_on_training():
    run = Together({})
    model, optimizer = prepared(run)
    for x in batches(run):
        one_step(model, optimizer, x)
        with pytest.raises(dpl.MismatchError, match=r"py:\d+$"):
            dpl.allreduce(torch.ones(1 + (dpl.rank() == 1)))
