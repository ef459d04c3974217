"""Seconds for forward and backward of one batch through a GPT-2-shaped model, a stage per rank.

    dpl-run -np 2 pipeline_step.py dpl torch ideal
    dpl-run -np 2 pipeline_step.py dpl parts --dtype bfloat16

`torch` is torch.distributed.pipelining's 1F1B. `ideal` is the time that the slowest stage needs for
its microbatches with no communication, times (microbatches + stages - 1) / microbatches.
`parts` is dpl with a hidden state that crosses once for each of its two uses in the next block, the
residual and the attention, and so does its gradient.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import timing
import torch
from torch import Tensor, nn
from torch.nn import functional

import dpl

SYSTEMS = ("dpl", "parts", "torch", "ideal")
HEAD_WIDTH = 64
VOCABULARY = 512  # so small that the output layer leaves the stages balanced


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, residual: Tensor, hidden: Tensor) -> Any:
        heads = self.to_heads(hidden).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        hidden = residual + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Stage(nn.Module):
    def __init__(self, width: int, blocks: int, first: bool, last: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width) if first else nn.Identity()
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, VOCABULARY) if last else nn.Identity()
        self.sends_parts = False

    def forward(self, x: Tensor, second_use: Tensor | None = None) -> Any:
        hidden = self.embed(x)
        for block in self.blocks:
            hidden, second_use = block(hidden, hidden if second_use is None else second_use), None
        return (hidden, hidden.view_as(hidden)) if self.sends_parts else self.head(hidden)


def loss_fn(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def with_torch(stage: Stage, x: Tensor, y: Tensor, microbatches: int) -> Callable[[], object]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    timing.start_torch_distributed()
    placed = PipelineStage(stage, dpl.rank(), dpl.size(), dpl.device())
    schedule = Schedule1F1B(placed, microbatches, loss_fn=loss_fn)
    inputs = (x,) if placed.is_first else ()
    return lambda: schedule.step(
        *inputs, target=y if placed.is_last else None, return_outputs=False
    )


def alone(stage: Stage, x: Tensor, y: Tensor, microbatches: int) -> Callable[[], object]:
    weight = next(stage.blocks.parameters())
    hidden = torch.randn(len(x) // microbatches, x.shape[1], len(weight)).to(weight)

    def run() -> None:
        for tokens, targets in zip(x.chunk(microbatches), y.chunk(microbatches), strict=True):
            output = stage(hidden.detach().requires_grad_() if dpl.rank() else tokens)
            if dpl.rank() == dpl.size() - 1:
                loss_fn(output, targets).backward()
            else:
                output.backward(hidden)

    return run


def build(system: str, stage: Stage, x: Tensor, y: Tensor, microbatches: int) -> Callable[[], None]:
    run: Callable[[], object]
    if system in ("torch", "ideal"):
        run = (with_torch if system == "torch" else alone)(stage, x, y, microbatches)
    else:
        stage.sends_parts = system == "parts" and dpl.rank() < dpl.size() - 1
        pipe = dpl.Pipeline([lambda: stage] * dpl.size(), loss_fn, microbatches=microbatches)
        run = lambda: pipe.train_step(x, y)  # noqa: E731

    def step() -> None:
        stage.zero_grad()
        run()

    return step


def bytes_sent(step: Callable[[], None]) -> int:
    before = dpl.stats()["bytes_sent"]
    step()
    return sum(dpl.allgather_object(dpl.stats()["bytes_sent"] - before))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="+", choices=SYSTEMS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--width", type=int, default=768, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--blocks", type=int, default=1, help="in each stage")
    parser.add_argument("--length", type=int, default=128, help="tokens in each microbatch")
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    dpl.init()
    torch.manual_seed(0)
    count, stages = options.microbatches, dpl.size()
    x, y = torch.randint(VOCABULARY, (2, count, options.length)).to(dpl.device())
    stage = Stage(options.width, options.blocks, dpl.rank() == 0, dpl.rank() == stages - 1)
    stage.to(dpl.device(), getattr(torch, options.dtype))
    steps = {name: build(name, copy.deepcopy(stage), x, y, count) for name in options.systems}
    result = timing.medians(steps, options.rounds)
    if "ideal" in result:
        result["ideal"] *= (count + stages - 1) / count
    result |= {f"{name} bytes": bytes_sent(steps[name]) for name in SYSTEMS[:2] if name in steps}
    timing.publish(result)


if __name__ == "__main__":
    main()
