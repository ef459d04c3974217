"""The models that the step-time benchmarks train, each with one global batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

# So low that every step is clipped. On a memorised batch a higher bound would soon be idle.
MAX_GRAD_NORM = 1e-3


@dataclass
class Workload:
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    optimizer_class: type[Optimizer]
    options: dict[str, Any]

    def optimizer(self, parameters: Iterable[Tensor], **more: Any) -> Optimizer:
        return self.optimizer_class(parameters, **self.options, **more)

    def loss_on(self, rank: int, size: int, device: torch.device) -> Callable[[nn.Module], Tensor]:
        """A model's loss on that rank's share of the batch."""
        x, y = (whole.tensor_split(size)[rank].to(device) for whole in (self.inputs, self.targets))
        return lambda model: nn.functional.cross_entropy(model(x).flatten(end_dim=-2), y.flatten())


_with_sgd = partial(Workload, optimizer_class=SGD, options={"lr": 0.01, "momentum": 0.9})
_with_adamw = partial(Workload, optimizer_class=AdamW, options={"lr": 1e-4})


def lenet() -> Workload:
    """0.4M parameters, mostly convolution time."""
    features = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(50 * 4 * 4, 500), nn.ReLU(), nn.Linear(500, 10)]
    images, labels = torch.randn(64, 1, 28, 28), torch.randint(0, 10, [64])
    return _with_sgd(nn.Sequential(*features, *head), images, labels)


def wide() -> Workload:
    """25M parameters in three matrices, and little arithmetic for each."""
    model = nn.Sequential()
    for inputs in (2048, 4096):
        model.extend([nn.Linear(inputs, 4096), nn.ReLU()])
    model.append(nn.Linear(4096, 10))
    return _with_sgd(model, torch.randn(128, 2048), torch.randint(0, 10, [128]))


def deep(blocks: int = 100, width: int = 64) -> Workload:
    """400 tiny tensors, so that overhead per tensor dominates."""
    model = nn.Sequential()
    for _ in range(blocks):
        model.extend([nn.Linear(width, width), nn.LayerNorm(width)])
    return _with_adamw(model, torch.randn(128, width), torch.randint(0, width, [128]))


def transformer(
    vocabulary: int = 8192, width: int = 256, batch: tuple[int, int] = (8, 64), depth: int = 6
) -> Workload:
    """By default, 9M parameters."""
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *layers, nn.Linear(width, vocabulary))
    return _with_adamw(model, *torch.randint(0, vocabulary, [2, *batch]))


def tall() -> Workload:
    """76M parameters in 24 layers, of which none is a large part, as in a large model."""
    return transformer(vocabulary=512, width=512, depth=24)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens, use_cache=False).logits


def distilgpt2() -> Workload:
    """The pretrained distilbert/distilgpt2, 82M parameters, on 4 sequences of 64 tokens."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    return _with_adamw(_Logits(model), *torch.randint(0, model.config.vocab_size, [2, 4, 64]))


def gpt2() -> Workload:
    """Hugging Face's GPT-2 at the size of `transformer`: 7M parameters, as its head is tied."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 8192, "n_positions": 64, "n_embd": 256, "n_layer": 6, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    return _with_adamw(_Logits(model), *torch.randint(0, sizes["vocab_size"], [2, 8, 64]))


def lora() -> Workload:
    """`gpt2` with peft's default adapters: 49K parameters train, so there is little to send."""
    from peft import LoraConfig, get_peft_model

    workload = gpt2()
    adapted = get_peft_model(workload.model.model, LoraConfig(fan_in_fan_out=True))
    return replace(workload, model=_Logits(adapted))


WORKLOADS = {
    make.__name__: make for make in (lenet, wide, deep, transformer, tall, distilgpt2, gpt2, lora)
}


def load(name: str) -> Workload:
    """The same on every rank."""
    torch.manual_seed(0)
    return WORKLOADS[name]()
