"""What synchronized batch norm adds to a step of a ResNet-20.

    dpl-run -np 2 batch_norm.py
    CUDA_MOCK_NO_SPIN=1 scripts/mock-gpus --count-only dpl-run -np 2 batch_norm.py --batch 2

On CPUs it gives the step's milliseconds with `batch_norm="sync"` and `"local"`. On GPUs it gives
the host's processor time, also for DDP with torch's SyncBatchNorm, which does not run on CPUs.
"""

import argparse
import os
import statistics
from collections.abc import Callable

import timing
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import dpl

PEER = "DDP, SyncBatchNorm"


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, stride=stride)
        self.second = convolution(outputs, outputs)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(self.first(x).relu()) + self.shortcut(x))


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(convolution(3, 16), nn.ReLU(), *blocks, *head)


def build(system: str, batch: int, layout: torch.memory_format) -> Callable[[], None]:
    torch.manual_seed(0)
    model = resnet20().to(dpl.device(), memory_format=layout)
    whole = torch.randn(batch, 3, 32, 32), torch.randint(10, [batch])
    x, y = (each.tensor_split(dpl.size())[dpl.rank()].to(dpl.device()) for each in whole)
    x = x.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if system == PEER:
        timing.start_torch_distributed()
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        dpl.DistributedOptimizer(optimizer, model, batch_norm=system)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def host_seconds(steps: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    clock = timing.ProcessorClock()
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for name in timing.turns(steps, rounds):
        timing.line_up()
        samples[name].append(clock.seconds_for(steps[name])["all threads"])
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--batch", type=int, default=128, help="over all ranks")
    parser.add_argument("--channels-last", action="store_true")
    options = parser.parse_args()
    dpl.init()
    torch.backends.cudnn.enabled = "CUDA_MOCK" not in os.environ  # the mocks have no cuDNN
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    on_cpu = dpl.device().type == "cpu"
    systems = ("sync", "local") if on_cpu else ("sync", "local", PEER)
    steps = {system: build(system, options.batch, layout) for system in systems}
    seconds = (timing.medians if on_cpu else host_seconds)(steps, options.rounds)
    milliseconds = {name: round(1000 * each, 2) for name, each in seconds.items()}
    timing.publish({"benchmark": "batch_norm", "milliseconds": milliseconds})


if __name__ == "__main__":
    main()
