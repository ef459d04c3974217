"""Seconds per step on paragraphs of uneven length, with a mean over tokens as the loss.

    dpl-run -np 2 uneven_lengths.py bytes|distilgpt2|equal|planning

`ddp` splits each batch evenly and pads. `grouped` does so with batches of like length, which is
another training. `dpl` has `ddp`'s batches. The text is Python's reference, from `pydoc_data`.
"""

import argparse
import contextlib
import copy
import timeit
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import timing
import torch
import workloads
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import dpl
from dpl.train.microbatches import plan

LONGEST, MAX_TOKENS, IGNORED = 512, 4096, -100
Epoch = Callable[[], int]  # returns the tokens that this rank has computed


class ByteModel(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(LONGEST, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
            for _ in range(4)
        )
        self.output = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Any:
        length = tokens.shape[1]
        future = torch.full([length, length], -torch.inf, device=tokens.device).triu(1)
        hidden = self.embedding(tokens) + self.positions[:length]
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        return self.output(hidden)


def paragraphs(encode: Callable[[str], Any], count: int) -> list[Tensor]:
    texts = sorted({" ".join(p.split()) for page in topics.values() for p in page.split("\n\n")})
    texts = [each for each in texts if len(each) > 8]
    drawn = (texts[number] for number in torch.randperm(len(texts))[:count])
    return [torch.tensor(list(encode(each))[: LONGEST + 1]) for each in drawn]


def collate(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return padded[:, :-1].clamp(min=0), padded[:, 1:]


def targets(samples: list[Tensor]) -> int:
    return sum(len(each) - 1 for each in samples)


def loss_of(model: nn.Module, part: tuple[Tensor, Tensor]) -> Tensor:
    x, y = (each.to(dpl.device()) for each in part)
    return nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def with_ddp(model: nn.Module, samples: list[Tensor], batch_size: int) -> Epoch:
    timing.start_torch_distributed()
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = adamw(model)

    def epoch() -> int:
        computed = 0
        for begin in range(0, len(samples), batch_size):
            batch = samples[begin : begin + batch_size]
            part = collate(own := batch[dpl.rank() :: dpl.size()])
            optimizer.zero_grad()
            (loss_of(wrapped, part) * (dpl.size() * targets(own) / targets(batch))).backward()
            optimizer.step()
            computed += part[0].numel()
        return computed

    return epoch


def with_loader(model: nn.Module, samples: list[Tensor], batch_size: int, **limits: Any) -> Epoch:
    optimizer = dpl.DistributedOptimizer(adamw(model), model)
    loader = dpl.MicrobatchLoader(samples, batch_size, collate_fn=collate, **limits)

    def epoch() -> int:
        computed = 0
        for batch in loader:
            optimizer.zero_grad()
            for part in batch:
                loss_of(model, part).backward()
                computed += part[0].numel()
            optimizer.step()
        return computed

    return epoch


def by_hand(model: nn.Module, samples: list[Tensor], batch_size: int, passes: int) -> Epoch:
    optimizer = dpl.DistributedOptimizer(adamw(model), model)

    def epoch() -> int:
        for begin in range(0, len(samples), batch_size):
            own = samples[begin : begin + batch_size][dpl.rank() :: dpl.size()]
            optimizer.zero_grad()
            for number in range(passes):
                with optimizer.no_sync() if number + 1 < passes else contextlib.nullcontext():
                    (loss_of(model, collate(own[number::passes])) / passes).backward()
            optimizer.step()
        return targets(samples) // dpl.size()

    return epoch


def uneven(model: nn.Module, samples: list[Tensor], size: int, rounds: int) -> dict[str, Any]:
    models = {name: copy.deepcopy(model).to(dpl.device()) for name in ("ddp", "grouped", "dpl")}
    epochs = {
        "ddp": with_ddp(models["ddp"], samples, size),
        "grouped": with_ddp(models["grouped"], sorted(samples, key=len), size),
        "dpl": with_loader(
            models["dpl"],
            samples,
            size,
            lengths=[len(each) - 1 for each in samples],
            max_tokens=MAX_TOKENS,
            weight_fn=lambda part: (part[1] != IGNORED).sum(),
        ),
    }
    tokens = {
        name: sum(dpl.allgather_object(run())) / targets(samples) for name, run in epochs.items()
    }
    with torch.no_grad():
        losses = {name: loss_of(each, collate(samples[:8])).item() for name, each in models.items()}
    seconds = timing.in_turns(epochs, dict.fromkeys(epochs, 1), rounds)
    per_step = {name: each * size / len(samples) for name, each in seconds.items()}
    return {"seconds": per_step, "tokens": tokens, "loss": losses}


def on_bytes() -> dict[str, Any]:
    return uneven(ByteModel(), paragraphs(str.encode, 256), 32, rounds=3)


def on_distilgpt2() -> dict[str, Any]:
    from transformers import AutoTokenizer

    model = workloads.distilgpt2().model.eval()  # with dropout the losses could not be compared
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    samples = paragraphs(lambda text: [*tokenizer.encode(text), tokenizer.eos_token_id], 96)
    return uneven(model, samples, 16, rounds=2)


def equal() -> dict[str, Any]:
    samples, passes = list(torch.randint(256, [32, 129])), 4
    first, second = (ByteModel().to(dpl.device()) for _ in range(2))
    epochs = {
        "by hand": by_hand(first, samples, 32, passes),
        "dpl": with_loader(second, samples, 32, microbatch_size=32 // (passes * dpl.size())),
    }
    return timing.medians(epochs, rounds=80)  # many short turns, as the difference is below noise


def planning() -> dict[str, Any]:
    """One rank's seconds, by the number of samples, for 16 on each rank."""
    known = np.array([len(each) - 1 for each in paragraphs(str.encode, 4096)])
    limits, generator = plan.Limits(None, MAX_TOKENS, 100), np.random.default_rng(0)

    def work(lengths: plan.Integers) -> None:
        plan.cut(lengths[plan.deal(lengths, [1] * (len(lengths) // 16), limits)[0]], limits)

    def seconds(count: int) -> float:
        batches = (generator.choice(known, count) for _ in range(15))
        return float(np.median([timeit.timeit(partial(work, each), number=1) for each in batches]))

    return {str(count): seconds(count) for count in (4096, 65536)}


def main() -> None:
    kinds = {"bytes": on_bytes, "distilgpt2": on_distilgpt2, "equal": equal, "planning": planning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    kind = parser.parse_args().kind
    dpl.init()
    torch.manual_seed(0)
    timing.publish(kinds[kind]())


if __name__ == "__main__":
    main()
