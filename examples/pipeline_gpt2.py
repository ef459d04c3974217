"""Fine-tunes GPT-2 on a text file in two stages, with its tied embedding on both.

    dpl-run -np 2 examples/pipeline_gpt2.py my_text.txt --checkpoint gpt2.pt

Four ranks make two replicas of each stage. The losses are those of finetune_gpt2.py.
"""

import argparse
from pathlib import Path

import torch
from finetune_gpt2 import IGNORED, make_samples, pad, read_lines
from torch import nn
from transformers import AutoTokenizer, GPT2LMHeadModel

import dpl


class Front(nn.Module):
    def __init__(self, gpt2: nn.Module, blocks: nn.ModuleList) -> None:
        super().__init__()
        self.words, self.positions, self.blocks = gpt2.wte, gpt2.wpe, blocks

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.words(tokens) + self.positions.weight[: tokens.shape[1]]
        # Padding comes last, so causal attention keeps it from the tokens that count.
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


def load_stages(name: str) -> list[nn.Module]:
    """The pipeline finds the tied weight, and keeps only this rank's stage."""
    model = GPT2LMHeadModel.from_pretrained(name, attn_implementation="sdpa")
    gpt2 = model.transformer
    # The output layer is as much work as five blocks, so the first stage takes all but one.
    back = nn.Sequential(gpt2.h[-1], gpt2.ln_f, model.lm_head)
    return [Front(gpt2, gpt2.h[:-1]), back]


def loss_fn(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)


def count_tokens(labels: torch.Tensor) -> torch.Tensor:
    return (labels != IGNORED).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--checkpoint", type=Path, help="resumed from, and written each epoch")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="lines, over all replicas")
    parser.add_argument("--microbatches", type=int, default=4)
    options = parser.parse_args()
    samples = make_samples(
        read_lines(options.text), AutoTokenizer.from_pretrained(options.model), length=128
    )

    dpl.init()
    pipe = dpl.Pipeline(
        load_stages(options.model),
        loss_fn,
        microbatches=options.microbatches,
        weight_fn=count_tokens,
    )
    pipe.eval()  # no dropout, so that the losses do not depend on the layout
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=5e-5)
    optimizer = dpl.DistributedOptimizer(optimizer, pipe, max_grad_norm=1.0)
    loader = dpl.DataLoader(
        samples, options.batch_size, shuffle=True, collate_fn=pad, group=pipe.data_group
    )
    state = {"model": pipe, "optimizer": optimizer, "loader": loader}
    if options.checkpoint:
        dpl.load(options.checkpoint, missing_ok=True, **state)

    for epoch in range(loader.epoch, options.epochs):
        for step, tokens in enumerate(loader, epoch * len(loader) + 1):
            optimizer.zero_grad()
            loss = pipe.train_step(tokens[:, :-1].clamp(min=0), tokens[:, 1:])
            optimizer.step()
            if dpl.rank() == 0:
                print(f"step {step} loss {loss:.6f} norm {optimizer.grad_norm:.4f}", flush=True)
        if options.checkpoint:
            dpl.save(options.checkpoint, **state)


if __name__ == "__main__":
    main()
