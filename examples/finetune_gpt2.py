"""Fine-tunes GPT-2 on a text file, with the same loss curve on any number of ranks.

    dpl-run -np 2 examples/finetune_gpt2.py my_text.txt --output my_model

Each line is a sample. dpl.MicrobatchLoader puts lines of like length together, so that little time
goes to padding, and the loss is the mean over all tokens of the batch. A rank that runs out of
memory goes on with fewer lines in a pass.

With --fully-shard, each rank holds only its part of the weights, gradients and optimizer state.
"""

import argparse
import codecs
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import dpl

IGNORED = -100  # the label that transformers leaves out of the loss


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, help="a folder for the fine-tuned model")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="lines, over all ranks")
    parser.add_argument("--length", type=int, default=128, help="longer lines are cut into pieces")
    parser.add_argument("--max-tokens", type=int, default=2048, help="in a pass of several lines")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--dropout", action="store_true", help="curves then depend on the ranks")
    parser.add_argument("--fully-shard", action="store_true", help="for a model too large to copy")
    options = parser.parse_args()
    if min(options.epochs, options.batch_size, options.length, options.max_tokens) < 1:
        parser.error("--epochs, --batch-size, --length and --max-tokens must be 1 or more")
    return options


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    return lines or sys.exit(f"{path} holds no text")


def make_samples(lines: list[str], tokenizer, length: int) -> list[torch.Tensor]:
    """A piece starts with the last token of the one before, so every token is predicted once."""
    samples = []
    for tokens in tokenizer(lines, split_special_tokens=True, verbose=False)["input_ids"]:
        line = torch.tensor([*tokens, tokenizer.eos_token_id])
        samples += [line[start : start + length + 1] for start in range(0, len(tokens), length)]
    return samples


def pad(samples: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(samples, batch_first=True, padding_value=IGNORED)


def shard_block_by_block(model: torch.nn.Module) -> None:
    """A block is whole only while it runs. The root keeps the embedding, which the head shares."""
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("dpl")
    mesh = torch.distributed.init_device_mesh(dpl.device().type, (dpl.size(),))
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


def save(model: torch.nn.Module, tokenizer, folder: Path) -> None:
    state = dpl.state_dict(model)  # all ranks send their shards to rank 0
    if dpl.rank() == 0:
        model.save_pretrained(folder, state_dict=state)
        tokenizer.save_pretrained(folder)


def main() -> None:
    options = parse_options()
    lines = read_lines(options.text)
    dpl.init()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    if options.fully_shard:
        shard_block_by_block(model)  # which moves one block at a time to the device
    else:
        model.to(dpl.device())
    model.train(options.dropout)
    length = min(options.length, model.config.max_position_embeddings - 1)
    samples = make_samples(lines, tokenizer, length)

    loader = dpl.MicrobatchLoader(
        samples,
        options.batch_size,
        lengths=[len(sample) for sample in samples],
        max_tokens=max(options.max_tokens, length + 1),
        shuffle=True,
        collate_fn=pad,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    optimizer = dpl.DistributedOptimizer(optimizer, model, max_grad_norm=1.0)

    def loss_of(labels: torch.Tensor) -> torch.Tensor:
        labels = labels.to(dpl.device())
        return model(labels.clamp(min=0), attention_mask=labels != IGNORED, labels=labels).loss

    for epoch in range(options.epochs):
        for step, batch in enumerate(loader, epoch * len(loader) + 1):
            optimizer.zero_grad()
            loss = batch.backward(loss_of)
            optimizer.step()
            if dpl.rank() == 0:
                print(f"step {step} loss {loss:.6f}", flush=True)

    if options.output:
        save(model, tokenizer, options.output)
    if options.fully_shard:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
