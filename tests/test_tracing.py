"""What the tracer reports, to dpl's recorder and to torch.profiler."""

import contextlib
import copy
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import dpl
from dpl import _torch, tracing
from dpl.profiling import recorder, torch_probes
from dpl.profiling.timeline import Events
from dpl.tracing import Kind
from dpl.train.sharding.shards import Shards
from dpl_launcher.runtime.accounting.ledger import ledger
from support.oracle import without_gaps
from support.process_groups import on_dpl_backend
from support.ranks import on_ranks


@contextlib.contextmanager
def recording():
    reports = []
    recorder.listen(reports.append)
    try:
        yield reports
    finally:
        recorder.stop_listening(reports.append)


def spans_in(reports):
    return [span for report in reports for span in report.spans]


def names_in(reports):
    events = (event for span in spans_in(reports) for event in Events(0)(span))
    return Counter(event["name"] for event in events if event["ph"] == "X")


def train(model, shard):
    optimizer = torch.optim.AdamW(model.parameters())
    dpl.DistributedOptimizer(optimizer, model, max_grad_norm=0.01, shard=shard)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.full([400], dpl.rank() + 1.0)).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("shard", [False, True])
@on_ranks("2-shm", "2-mpi", "2+1")
@without_gaps()
def test_each_part_of_a_step_shows_and_the_weights_are_those_of_an_unrecorded_run(shard):
    model = nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 400))
    unrecorded = copy.deepcopy(model)
    train(unrecorded, shard)
    with recording() as reports:
        train(model, shard)
    torch.testing.assert_close(model.state_dict(), unrecorded.state_dict(), rtol=0, atol=0)

    names = names_in(reports)
    assert names["update"] == names["backward"] == 3
    assert names["gradients"] == names["transfer: gradients"] == 3
    assert names["clipping"] == 6  # the norm, then the scaling
    assert names["waiting"] >= 6
    overlaps = dpl.stats()["backend"] == "mpi" or dpl.size() == 3
    assert names["transfer: bucket 0"] == names["transfer: bucket 1"] == 2 * overlaps
    gradients = [
        span.bytes_sent
        for span in spans_in(reports)
        if span.activity.header and span.activity.header.kind in ("backward", "bucket")
    ]
    assert sum(gradients) == 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert names["transfer: gather weights"] == 3 * shard


@on_ranks("2-shm")
def test_a_sharded_update_still_clips_as_it_goes():
    with recording(), mock.patch.object(Shards, "update", autospec=True) as update:
        train(nn.Linear(400, 400), shard=True)
    assert [call.args[2] < 1 for call in update.call_args_list] == [True] * 3


@on_dpl_backend("2-shm")
def test_the_buckets_of_ddp_show():
    model = nn.parallel.DistributedDataParallel(nn.Linear(400, 400))
    with recording() as reports:
        model(torch.ones(400)).sum().backward()
    transfers = [span for span in spans_in(reports) if span.activity.kind is Kind.TRANSFER]
    assert [(span.activity.header.kind, span.bytes_sent) for span in transfers] == [
        ("all_reduce", 400 * 401 * 4)
    ]


@pytest.mark.parametrize("length", [1, 16 << 10, (16 << 10) + 1, 1 << 20])
@on_ranks("2-shm", "2-mpi")
def test_a_late_rank_is_waiting_and_not_transfer_even_if_it_does_not_record(length):
    tensor = torch.ones(length)
    with recording() if dpl.rank() == 0 else contextlib.nullcontext() as reports:
        dpl.barrier()
        time.sleep(0.05 * dpl.rank())
        came = time.monotonic_ns()
        dpl.allreduce(tensor)
    assert (tensor == 2).all()
    came = dpl.broadcast_object(came, root=1)
    if dpl.rank() == 0:
        wait, transfer, _ = spans_in(reports)[-3:]
        assert (wait.activity.kind, transfer.activity.kind) == (Kind.WAITING, Kind.TRANSFER)
        assert came <= wait.end == transfer.begin
        assert transfer.bytes_sent == tensor.nbytes
        assert transfer.activity.announced <= wait.begin


@on_ranks("2-shm")
def test_a_step_counts_once_if_it_is_nested_or_follows_one_that_raised():
    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    weight = torch.ones(1, requires_grad=True)
    plain, nested = torch.optim.SGD([weight]), Nested([weight])
    with recording() as reports:
        nested.step()
        with contextlib.suppress(ZeroDivisionError):
            plain.step(lambda: 1 / 0)
        plain.step()
        with contextlib.suppress(ZeroDivisionError):
            torch.optim.SGD([weight]).step(lambda: 1 / 0)  # and is never called again
        nested.step()
    assert (names_in(reports)["update"], reports[-1].unfinished) == (4, [])
    ledger.open(False)
    for _ in range(3):
        nested.step()
    assert ledger.read().steps == 3


@on_ranks("2-shm")
def test_clipping_shows_however_it_was_imported():
    weight = torch.ones(4, requires_grad=True)
    weight.sum().backward()
    with recording() as reports:
        assert clip_grad_norm_(weight, 1.0) == 2
        torch.nn.utils.clip_grad_norm_(weight, 1.0)
        clip_grad_value_(weight, 0.25)
    assert names_in(reports)["clipping"] == 2 + 2 + 1  # a norm and a scaling for each of the first
    assert weight.grad.tolist() == [0.25] * 4


class Accounts(torch.utils.data.Dataset):
    """Each sample says whether the ledger called its reading "loading"."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return ledger.read().account == "loading"


@pytest.mark.parametrize("kind", [dpl.DataLoader, torch.utils.data.DataLoader])
@on_ranks("2-shm")
def test_waiting_for_a_loader_is_loading_unless_another_thread_does_it(kind):
    with recording() as reports:
        ledger.open(False)
        for batch in kind(Accounts(), 5):
            assert batch.all() and ledger.read().account == "compute"
    assert names_in(reports)["loading"] == 4  # the start, two batches and the end
    counted = ledger.read().whole
    expected = ([6, 4][dpl.rank()], 10) if kind is dpl.DataLoader else (0, 0)
    assert (counted.samples, counted.batch_samples) == expected
    with ThreadPoolExecutor() as pool:
        assert not any(pool.submit(list, torch.utils.data.DataLoader(Accounts())).result())


@on_ranks("2-shm")
@pytest.mark.parametrize("split", [True, False])
def test_the_ledger_counts_the_padding_of_microbatches(split):
    lengths = list(range(20, 30))
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    samples = [torch.ones(length) for length in lengths]
    options = {"lengths": lengths, "max_tokens": 90, "collate_fn": pad, "split": split}
    loader = dpl.MicrobatchLoader(samples, 10, **options)
    ledger.open(False)
    with torch.no_grad():
        values = torch.cat([part.flatten() for batch in loader for part in batch])
    counted = ledger.read().whole
    assert (counted.tokens, counted.padded_tokens) == (values.sum(), len(values))
    assert counted.tokens < counted.padded_tokens


@pytest.mark.parametrize("shard", [False, True])
@on_ranks("2-shm")
def test_the_ledger_counts_one_step_for_several_optimizers(shard):
    torch_probes.watch_loaders_and_optimizers()
    model = nn.Linear(400, 400)
    optimizers = [torch.optim.AdamW([parameter]) for parameter in model.parameters()]
    for optimizer in optimizers:
        dpl.DistributedOptimizer(optimizer, model, shard=shard)
    for step in range(5):
        if step == 2:  # by now, the optimizers of earlier tests are forgotten
            ledger.open(False)
        model(torch.ones(400)).sum().backward()
        with torch_probes.watch_backward_and_updates():
            for optimizer in optimizers:
                optimizer.step()
    reading = ledger.read()
    assert (reading.steps, reading.whole.steps, reading.account) == (3, 2, "compute")
    assert reading.whole.communication > 0 and reading.whole.waiting > 0
    assert (reading.whole.update > 0) != shard


@on_ranks("2-shm")
def test_the_ledger_leaves_a_collective_that_raises():
    ledger.open(False)
    with pytest.raises(dpl.MismatchError):
        dpl.allreduce(torch.ones(1 + dpl.rank()))
    assert ledger.read().account == "compute"


@on_ranks("2-shm")
def test_nothing_is_left_in_place_afterwards_or_in_a_forked_child():
    def places():
        hooks = len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks)
        clipping = [cell.cell_contents for cell in _torch.clipping_cells()]
        return tracing.is_on(), tracing.times_updates, torch.autograd.backward, hooks, clipping

    torch_probes.watch_loaders_and_optimizers()  # which stays, for the ledger
    before = places()
    with recording():
        assert all(now != earlier for now, earlier in zip(places(), before, strict=True))
        if (child := os.fork()) == 0:
            os._exit(places() != before)
        assert os.waitpid(child, 0)[1] == 0
    assert places() == before


@on_ranks("2-shm")
def test_a_script_that_outruns_the_reports_holds_a_bounded_log():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "_SECONDS_BETWEEN_REPORTS", 3600)
        patch.setattr(recorder, "_LONGEST_LOG", 40)
        with recording() as reports:
            for _ in range(100):
                dpl.barrier()
    assert names_in(reports)["barrier"] == 100
    assert max(len(report.spans) for report in reports) <= 40


@pytest.mark.parametrize("shard", [False, True])
@on_ranks("2-shm")
def test_the_spans_show_in_torchs_profiler(shard):
    with torch.profiler.profile() as profile:
        train(nn.Linear(400, 400), shard)
    names = Counter(event.name for event in profile.events())
    assert names["dpl::gradients"] == names["dpl::transfer: gradients"] == names["dpl::step"] == 3
    assert (names["dpl::clipping"], names["dpl::update"]) == (6, 3 * shard)
    assert not tracing.is_on()
