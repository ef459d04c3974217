import pytest
import torch

import dpl
from examples.running import run_example
from support.ranks import on_ranks

LINES = ["a", "abc cab bca abc", "ba", "cc ab", "b a c"]


def save_tiny_gpt2(transformers, folder):
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *"abcĠ"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": 5, "n_positions": 9, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def plain_curve(transformers, folder, steps):
    """Every token of LINES in each step, with no padding and nothing of dpl."""
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=0.01), []
    pieces = ["a.", "abc cab b", "bca abc.", "ba.", "cc ab.", "b a c."]
    pieces = [torch.tensor([".abc ".index(letter) for letter in piece]) for piece in pieces]
    for _ in range(steps):
        logits = torch.cat([model(piece[None, :-1]).logits[0] for piece in pieces])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([p[1:] for p in pieces]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        curve.append(loss.item())
    return curve


@pytest.mark.parametrize("options", [[], ["--fully-shard"]])
@on_ranks("2-shm", "2-gpu")
@pytest.mark.slow
def test_two_ranks_follow_the_plain_loss_curve(rank_setup, tmp_path, options):
    transformers = pytest.importorskip("transformers")
    text, model, output = tmp_path / "text.txt", tmp_path / "tiny", tmp_path / "tuned"
    if dpl.rank() == 0:
        text.write_text("\r\n\r\n".join(LINES), encoding="utf-8-sig")
        save_tiny_gpt2(transformers, model)
    dpl.barrier()
    arguments = [text, "--model", model, "--output", output, "--epochs", 4, "--lr", 0.01]
    printed, _ = run_example(rank_setup, "finetune_gpt2.py", *arguments, *options)
    if dpl.rank() == 0:
        rows = [line.split() for line in printed.splitlines()]
        expected = plain_curve(transformers, model, 5)
        losses = [float(row[3]) for row in rows]
        assert losses == pytest.approx(expected[:4], abs=1e-5)
        assert losses[-1] < losses[0] - 0.01
        assert plain_curve(transformers, output, 1) == pytest.approx(expected[4:], abs=1e-5)
