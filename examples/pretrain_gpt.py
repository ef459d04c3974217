"""Pretrains a small GPT on the bytes of a text, by steps, with Muon and AdamW.

    dpl-run -np 2 examples/pretrain_gpt.py [my_text.txt]

With no file it trains on the language reference that comes with Python. Stop it at any time: the
same command goes on from the last checkpoint, on any number of ranks.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from tqdm import tqdm

import dpl

T = TypeVar("T")
BYTES = 256  # the vocabulary
HEAD_WIDTH = 32
WARMUP_STEPS = 20


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Gpt(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, BYTES, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        """Returns the mean loss of predicting each byte from those before it."""
        windows = windows.to(self.head.weight.device).long()
        x = self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), windows[:, 1:].flatten())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, nargs="?", help="any file")
    parser.add_argument("--folder", type=Path, default="runs/gpt", help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    parser.add_argument("--batch-size", type=int, default=32, help="windows, over all ranks")
    parser.add_argument("--microbatch-size", type=int, default=8, help="windows in one pass")
    parser.add_argument("--context", type=int, default=64, help="bytes in a window")
    parser.add_argument("--heads", type=int, default=2, help=f"of width {HEAD_WIDTH} each")
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    for name, value in vars(options).items():
        if isinstance(value, int) and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be 1 or more")
    return options


def read_windows(path: Path | None, context: int) -> tuple[TensorDataset, TensorDataset]:
    """Cuts the text into windows, and holds out the last twentieth of them."""
    try:
        text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if len(text) <= 20 * context:
        sys.exit(f"the text must be longer than 20 windows, or {20 * context} bytes")
    # A window ends with the first byte of the next, which is its last target.
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context)
    held_out = len(windows) // 20
    return TensorDataset(windows[:-held_out]), TensorDataset(windows[-held_out:])


def make_optimizers(model: Gpt) -> tuple[torch.optim.Optimizer, torch.optim.Optimizer]:
    """Muon is meant for the hidden matrices. AdamW takes the embeddings, norms and head."""
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)


def rate_factor(step: int) -> float:
    """Warms up, then decays. It does not depend on --steps, so a finished run can be extended."""
    return min((step + 1) / WARMUP_STEPS, (WARMUP_STEPS / (step + 1)) ** 0.5)


def forever(loader: Iterable[T]) -> Iterator[T]:
    while True:
        yield from loader


@torch.no_grad()
def evaluate(model: Gpt, data: TensorDataset, batch_size: int) -> float:
    mean = dpl.Mean()
    for (windows,) in dpl.DataLoader(data, batch_size):
        mean.update(model(windows))
    return float(mean.compute())


def main() -> None:
    options = parse_options()
    training, held_out = read_windows(options.text, options.context)
    dpl.init()
    torch.manual_seed(0)
    model = Gpt(options.heads * HEAD_WIDTH, options.layers, options.context).to(dpl.device())
    muon, adamw = (dpl.DistributedOptimizer(each, model) for each in make_optimizers(model))
    muon_rate = torch.optim.lr_scheduler.LambdaLR(muon, rate_factor)
    adamw_rate = torch.optim.lr_scheduler.LambdaLR(adamw, rate_factor)
    loader = dpl.MicrobatchLoader(
        training, options.batch_size, microbatch_size=options.microbatch_size, shuffle=True
    )
    run = dpl.Checkpointer(
        options.folder,
        keep=2,
        model=model,
        muon=muon,
        adamw=adamw,
        muon_rate=muon_rate,
        adamw_rate=adamw_rate,
        loader=loader,
    )
    done = run.load().get("step", 0)

    steps = range(done + 1, options.steps + 1)
    with tqdm(initial=done, total=options.steps, unit="step", disable=dpl.rank() != 0) as progress:
        for step, batch in zip(steps, forever(loader), strict=False):
            model.zero_grad()
            loss = batch.backward(lambda part: model(*part))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # one norm over both optimizers
            for each in muon, adamw, muon_rate, adamw_rate:
                each.step()
            run.save_on_failure(step=step)
            if step % options.save_every == 0 or step == options.steps:
                run.save(step=step)
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            progress.update()
    run.wait()

    held_out_loss = evaluate(model, held_out, options.microbatch_size * dpl.size())
    if dpl.rank() == 0:
        print(f"held-out loss {held_out_loss:.4f} per byte")


if __name__ == "__main__":
    main()
