import runpy
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import dpl
from dpl.train.checkpoint.on_failure import ending
from examples.running import EXAMPLES, run_example
from support.ranks import on_ranks

CONTEXT, STEPS = 8, 4


def plain_loss(text):
    """The held-out loss of one process on the CPU, with no loader and no microbatches."""
    example = runpy.run_path(str(EXAMPLES / "pretrain_gpt.py"))
    training, held_out = example["read_windows"](text, CONTEXT)
    torch.manual_seed(0)
    model = example["Gpt"](example["HEAD_WIDTH"], 1, CONTEXT)
    optimizers = example["make_optimizers"](model)
    rates = [torch.optim.lr_scheduler.LambdaLR(each, example["rate_factor"]) for each in optimizers]
    for _ in range(STEPS):
        model.zero_grad()
        model(*training.tensors).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in *optimizers, *rates:
            each.step()
    return model(*held_out.tensors).item()


@on_ranks("2-shm", "2-gpu")
@pytest.mark.slow
def test_a_resumed_run_ends_as_one_process_does(rank_setup, tmp_path):
    text, folder = tmp_path / "text.txt", tmp_path / "run"
    if dpl.rank() == 0:
        text.write_text("the quick brown fox jumps over the lazy dog. " * 4)
    dpl.barrier()
    # Each batch holds all 21 windows, so their order does not matter.
    arguments = [text, "--folder", folder, "--context", CONTEXT, "--heads", 1, "--layers", 1]
    with (
        mock.patch.object(ending, "of_process"),  # later tests share this process
        register_optimizer_step_post_hook(updates := mock.Mock()),
    ):
        run_example(rank_setup, "pretrain_gpt.py", *arguments, "--steps", STEPS // 2)
        printed, _ = run_example(rank_setup, "pretrain_gpt.py", *arguments, "--steps", STEPS)
    assert updates.call_count == 2 * STEPS  # of two optimizers, with no step made twice
    if dpl.rank() == 0:
        # Muon works in bfloat16, which magnifies differences in rounding.
        assert float(printed.split()[2]) == pytest.approx(plain_loss(text), abs=2e-3)
