"""Under NCCL, buckets leave from the hook's thread, whatever else happens during the pass."""

import contextlib
import re
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import dpl
from dpl.comm import cuda
from dpl.comm.engine import scheduler
from dpl.comm.gpu.reservation import Reservation
from dpl.comm.world import engine, scheduler_of
from support.oracle import (
    Together,
    assert_trains_as_one,
    mean_loss,
    mlp,
    prepared,
    small_thresholds,
    train,
)
from support.ranks import on_ranks, wait_for


@contextlib.contextmanager
def launches():
    """Notes, for each reserved all-reduce, whether the rank had its values or filled in."""
    seen, original = [], Reservation._launch_next

    def note(self, ready):
        seen.append("filled in" if ready is self._allocated else "own")
        original(self, ready)

    with mock.patch.object(Reservation, "_launch_next", note):
        yield seen


@on_ranks("3-sim", "2-gpu")
@small_thresholds()
def test_a_steady_step_takes_three_rounds_and_submits_nothing():
    run, world = Together({}), scheduler_of(None)
    model, optimizer = prepared(run)
    train(run, model, optimizer, 4)
    x = run.batch()
    optimizer.zero_grad()
    before = world.rounds.entered
    with launches() as seen, mock.patch.object(world, "submit", side_effect=AssertionError):
        mean_loss(model, x).backward()
        optimizer.step()
    assert (world.rounds.entered - before, seen) == (3, ["own"] * 3)


@on_ranks("2-gpu")  # the double makes a launch wait for the one before
def test_a_rank_with_one_microbatch_ends_it_before_the_others_come_to_their_last(tmp_path):
    def script(run):
        model, optimizer = prepared(run)
        options = {"microbatch_size": 4 if run.is_first else 1}
        for step, samples in enumerate(run.whole(6, 4 * dpl.size(), 6)):
            loader = dpl.MicrobatchLoader(samples, len(samples), **options)
            optimizer.zero_grad()
            seen.clear()
            for batch in [[samples]] if run.alone else loader:
                for number, part in enumerate(batch):
                    if number == 1:
                        wait_for(tmp_path / str(step))
                    mean_loss(model, part).backward()
                    if run.is_first and not run.alone:
                        (tmp_path / str(step)).touch()
            optimizer.step()
        return model

    with launches() as seen:
        assert_trains_as_one(script)
    assert seen == ["own"] * 3


class Branches(nn.Module):
    """Backward reaches `head`, then `extra` if it is used, then `middle`'s hook, then `body`."""

    def __init__(self):
        super().__init__()
        self.body, self.extra, self.head = (nn.Linear(6, 6).double() for _ in range(3))

    def forward(self, x, uses_extra, middle):
        hidden = self.body(x)
        hidden.register_hook(middle)
        return self.head(self.extra(hidden) if uses_extra else hidden).square().mean()


def with_the_last_rank_behind(middle):
    """In the third step, the last rank leaves a bucket empty that the others launch."""

    def script(run):
        model, optimizer = prepared(run, Branches)
        for step in range(5):
            optimizer.zero_grad()
            generator = torch.Generator().manual_seed(step)
            x = torch.randn(dpl.size(), 2, 6, dtype=torch.float64, generator=generator)
            ranks = range(dpl.size()) if run.alone else [dpl.rank()]
            hook = middle if step == 2 and not run.alone else lambda _: None
            losses = [
                model(x[rank].to(run.device), step != 2 or rank < dpl.size() - 1, hook)
                for rank in ranks
            ]
            (sum(losses) / len(losses)).backward()
            optimizer.step()
        return model

    with launches() as seen:
        assert_trains_as_one(script)
    return seen


@on_ranks("3-sim", "2-gpu")
@pytest.mark.parametrize("in_the_world", [True, False])
def test_a_rank_that_is_behind_fills_in_before_a_collective_inside_backward(in_the_world):
    group, sums = None if in_the_world else dpl.new_group(range(dpl.size())), []

    def middle(_):
        sums.append(dpl.allreduce(torch.ones(3, device=dpl.device()), group=group))

    seen = with_the_last_rank_behind(middle)
    assert sums[0].tolist() == [dpl.size()] * 3
    assert ("filled in" in seen) == (dpl.rank() == dpl.size() - 1)


@on_ranks("3-sim", "2-gpu")
@pytest.mark.fresh_engine
def test_a_rank_that_waits_fills_in_for_those_that_wait_for_their_gpus():
    def middle(_):
        if dpl.rank() < dpl.size() - 1:
            cuda.api.synchronize()
        dpl.barrier()

    with mock.patch.object(scheduler, "_LONG_WAIT_SECONDS", 0.0):
        with_the_last_rank_behind(middle)


@on_ranks("3-sim", "2-gpu")
def test_ranks_that_reach_their_first_parameter_before_and_after_a_collective():
    def script(run):
        model, optimizer = prepared(run, Branches)
        for _ in range(3):
            optimizer.zero_grad()
            hidden = model.body(torch.ones(1, 6, dtype=torch.float64, device=run.device))
            first, others = model.head(hidden).sum(), hidden.sum()
            if run.alone:
                ((first + others * (dpl.size() - 1)) / dpl.size()).backward()
            else:
                hidden.register_hook(lambda _: dpl.barrier())
                (first if run.is_first else others).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-sim", "2-gpu")
def test_a_pass_that_one_rank_breaks_off_and_repeats():
    def script(run):
        def fail(_):
            raise MemoryError

        model, optimizer = prepared(run, Branches)
        for step in range(5):
            x = run.batch()
            if step == 2 and not run.alone and run.is_first:
                with pytest.raises(MemoryError):
                    model(x + 1, True, fail).backward()
            optimizer.zero_grad()
            model(x, True, lambda _: None).backward()
            optimizer.step()
        return model

    assert_trains_as_one(script)


@on_ranks("3-sim", "2-gpu")
@pytest.mark.fresh_engine
def test_another_threads_collectives_beside_the_passes():
    def script(run):
        if run.alone:
            return train(run, *prepared(run), 6)

        def log():
            cuda.prepare_thread(dpl.device())
            one = torch.ones(1, device=dpl.device())
            sums.extend(dpl.allreduce(one.clone(), group=group) for _ in range(40))

        group, sums = dpl.new_group(range(dpl.size())), []
        model, optimizer = prepared(run)
        (thread := threading.Thread(target=log)).start()
        train(run, model, optimizer, 6)
        thread.join()
        assert [each.item() for each in sums] == [dpl.size()] * 40
        return model

    assert_trains_as_one(script)


def third_pass_with(middle):
    run = Together({})
    model, optimizer = prepared(run, Branches)
    for step in range(3):
        optimizer.zero_grad()
        model(run.batch(), True, middle if step == 2 else lambda _: None).backward()
        optimizer.step()


@on_ranks("3-sim")
@pytest.mark.parametrize("until_the_abort", [False, True])
@small_thresholds()
def test_a_rank_that_stalls_inside_backward_is_named(tmp_path, until_the_abort):
    def middle(_):
        if dpl.rank() == 1:
            wait_for(tmp_path / "0")
            wait_for(tmp_path / "2")
            raise MemoryError
        else:  # the deadline is short only from here on, however slow the machine is
            scheduler_of(None)._detector._give_up_after = 3.0

    try:
        with pytest.raises(MemoryError if dpl.rank() == 1 else dpl.StallError) as raised:
            third_pass_with(middle)
        assert dpl.rank() == 1 or re.search(r"rank 1 .*did not come", str(raised.value))
        if until_the_abort and dpl.rank() != 1:
            engine().gpu.watchdog._thread.join()
    finally:
        (tmp_path / str(dpl.rank())).touch()
        with contextlib.suppress(dpl.DplError):  # rank 1 may only now hear of the abort
            dpl.shutdown()


@on_ranks("3-sim")
@small_thresholds()
def test_a_rank_that_leaves_inside_backward_is_named():
    def middle(_):
        if dpl.rank() == 1:
            raise MemoryError

    if dpl.rank() == 1:
        with pytest.raises(MemoryError):
            third_pass_with(middle)
    else:
        with pytest.raises(dpl.PeerError, match=r"rank 1 .*ended.* in backward"):
            third_pass_with(middle)


@on_ranks("3-sim")
@pytest.mark.parametrize("on_one_line", [False, True])
@small_thresholds()
def test_passes_that_begin_alike_and_reach_different_models_waste_no_transfer(on_one_line):
    def backward(loss):
        loss.backward()

    run = Together({})
    generator, first = prepared(run, lambda: mlp(6, 9, 6))
    critic, second = prepared(run)
    sizes = []
    for _ in range(5):
        x = run.batch()
        first.zero_grad()
        second.zero_grad()
        before = dpl.stats()["bytes_sent"]
        with launches() as seen:
            backward(critic(x).mean())
            second.zero_grad()
            loss = critic(generator(x)).mean()
            backward(loss) if on_one_line else loss.backward()
        sizes.append(dpl.stats()["bytes_sent"] - before)
    assert sizes[-1] == sizes[0], "the first step sent each gradient once"
    assert on_one_line or len(seen) > 2 * 3, "the generator's buckets left early too"
