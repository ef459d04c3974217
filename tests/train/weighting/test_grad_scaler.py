"""A GradScaler changes nothing in how a pass counts, and sees the whole batch's gradient."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils import data

import dpl
from support.losses import IN_PARTS, samples, summed, tokens
from support.oracle import assert_trains_as_one, mean_loss, mlp
from support.ranks import on_ranks


@on_ranks("3-shm")
@pytest.mark.parametrize("as_list", [False, True])
def test_a_summed_loss_under_a_grad_scaler(as_list):
    def script(run):
        model, scaler = run.build(mlp), torch.amp.GradScaler("cpu", init_scale=8)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model)
        for x, y in (data.DataLoader if run.alone else dpl.DataLoader)(samples(run), 7):
            optimizer.zero_grad()
            losses = [summed(model(x), y), tokens(model(x), y, reduction="sum")]
            torch.autograd.backward(scaler.scale(losses if as_list else sum(losses)))
            scaler.step(optimizer)
            scaler.update()
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm", slow=["2-gpu"])
@pytest.mark.parametrize("habit", ["plain", "fused", "clipped"])
def test_a_scaler_sees_the_whole_gradient_after_passes_under_no_sync(habit):
    """The second batch overflows on one rank, and the third leaves a rank with filler."""

    def script(run):
        model = run.build(lambda: mlp(dtype=torch.float32))
        scaler = torch.amp.GradScaler(run.device.type, init_scale=8)
        plain = torch.optim.SGD(model.parameters(), lr=0.1, fused=habit == "fused")
        optimizer = run.wrap(plain, model)
        inputs = run.whole(15, 6, dtype=torch.float32).cpu()
        inputs[13, 0] = torch.inf
        for x in (data.DataLoader if run.alone else dpl.DataLoader)(inputs, 7):
            optimizer.zero_grad()
            with run.no_sync(optimizer):
                scaler.scale(mean_loss(model, x.to(run.device))).backward()
            if habit == "clipped":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return model, torch.tensor(scaler.get_scale())

    assert_trains_as_one(script, 1e-5)


@on_ranks("3-shm")
def test_a_scaler_after_a_local_loop_in_which_a_rank_has_no_microbatch():
    def script(run):
        model, scaler = run.build(mlp), torch.amp.GradScaler("cpu", init_scale=8)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        inputs = run.whole(9, 6)
        for number, batch in enumerate((data.DataLoader if run.alone else IN_PARTS)(inputs, 7)):
            with run.no_sync(optimizer) if number else contextlib.nullcontext():
                for x in [batch] if run.alone else batch:
                    scaler.scale(mean_loss(model, x)).backward()
        scaler.step(optimizer)
        return model

    assert_trains_as_one(script)


@on_ranks("3-shm")
def test_a_scaler_leaves_the_reduction_to_step_if_a_rank_has_made_no_pass():
    def script(run):
        model, scaler = run.build(mlp), torch.amp.GradScaler("cpu", init_scale=8)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        dataset = data.TensorDataset(run.whole(12, 1, 6), torch.arange(12) < 10)
        for xs, is_kept in (data.DataLoader if run.alone else dpl.DataLoader)(dataset, 6):
            optimizer.zero_grad(set_to_none=False)
            for x in xs[is_kept]:
                with run.no_sync(optimizer):
                    scaler.scale(mean_loss(model, x) / len(xs)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model

    assert_trains_as_one(script)
